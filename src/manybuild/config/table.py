"""The base class of all configuration tables."""

from msgspec import Struct


class ConfigTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="kebab"):
    """A table with kebab-case keys that rejects unknown keys."""
