"""Generate CI pipelines and the README's variant table from the matrix."""
