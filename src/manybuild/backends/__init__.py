"""Backends that run a project's build system."""
