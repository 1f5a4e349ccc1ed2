"""Package a backend's build output as distributable artifacts."""
