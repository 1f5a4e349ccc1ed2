"""The exception that makes a compiler call bypass the object cache."""


class UncacheableError(Exception):
    """The call is not known to be safe to cache. The message is the reason shown to the user."""
