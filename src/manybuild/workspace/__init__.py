"""A variant's build directory, environment variables and compiler wrappers."""
