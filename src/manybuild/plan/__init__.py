"""Resolve a configuration into one Recipe per variant. The only I/O is reading bundled data."""
