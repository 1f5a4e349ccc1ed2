"""Check a release for completeness, and upload it."""
