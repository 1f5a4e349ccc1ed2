"""Reports on the host system and the checkout."""
