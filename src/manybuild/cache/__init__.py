"""The local cache directory, its eviction, and remote cache storage."""
