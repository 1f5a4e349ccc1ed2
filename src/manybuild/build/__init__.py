"""The build pipeline of a variant, and the scheduler of a build matrix."""
