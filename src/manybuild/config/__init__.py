"""The typed configuration model and its loader."""
