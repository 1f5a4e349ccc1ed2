"""The object cache: keys, direct mode and storage."""
