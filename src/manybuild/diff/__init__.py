"""Compare two variants, artifacts, logs or revisions."""
