"""Generate an initial configuration by static analysis of a project's files."""
