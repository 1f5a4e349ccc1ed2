"""Manifests and build records: the metadata of the artifacts in an output directory."""
