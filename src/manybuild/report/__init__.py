"""Read the build results in an output directory, and structure them for a report."""
