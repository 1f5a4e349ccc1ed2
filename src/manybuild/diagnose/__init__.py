"""Diagnose build failures from the log, the checkout and the host system."""
