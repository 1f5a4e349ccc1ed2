"""General utilities for files, processes and logs."""
