"""Scripts that run in the build environment's Python interpreter."""
