"""Build every variant of a native library from one table."""

__version__ = "0.1.0"
# The version that runs manybuild itself in images and CI pipelines.
DEFAULT_PYTHON_VERSION = "3.15"
