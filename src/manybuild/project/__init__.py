"""The user's project: its location, its metadata and private source snapshots."""
