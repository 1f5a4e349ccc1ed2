"""Resolve, install, share and lock compilers, CUDA, Python interpreters and build requirements."""
