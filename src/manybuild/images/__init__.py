"""Dockerfiles and a compose file, and the steps that they run."""
