"""Hardware detection on the host."""
