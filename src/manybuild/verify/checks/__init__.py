"""The individual artifact checks."""
