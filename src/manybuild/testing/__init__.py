"""Install an artifact in an isolated environment, and test it there."""
