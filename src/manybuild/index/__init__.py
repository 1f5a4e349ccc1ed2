"""Static pip indexes and conda channels."""
