"""Handle all compiler calls of a run, with one job pool and one object cache."""
