"""The directories whose paths differ between variants, and the names that replace them."""

import os
import re
from collections.abc import Sequence

PREFIX_MAP_OPTIONS = ("-ffile-prefix-map=", "-fdebug-prefix-map=", "-fmacro-prefix-map=")
# Marks a replaced prefix in a key, to distinguish it from a real path that equals the replacement.
_MARKER = "\0"


class PrefixMap:
    def __init__(self, entries: Sequence[tuple[str, str]] = ()) -> None:
        """`entries` pairs each directory with its name in objects. The last match applies."""
        self.entries = tuple(entries)
        self.directories = tuple(directory for directory, _ in entries)
        self._names = {os.fsencode(directory): name.encode() for directory, name in entries}
        self._pattern = b"|".join(re.escape(os.fsencode(d)) for d in reversed(self.directories))

    def add_entry(self, directory: str, name: str) -> PrefixMap:
        """Return a copy in which `directory` has the highest priority."""
        return PrefixMap([*self.entries, (directory, name)])

    def format_options(self) -> list[str]:
        return [f"-ffile-prefix-map={directory}={name}" for directory, name in self.entries]

    def map_text(self, text: bytes, *, prefix_pattern: bytes = b"", marked: bool = True) -> bytes:
        """Replace each directory in `text` that follows `prefix_pattern`.

        If `marked`, precede each replacement with a marker, for use in a cache key.
        """
        parts = re.split(b"(%s)(%s)" % (prefix_pattern, self._pattern), text)
        marker = _MARKER.encode() if marked else b""
        parts[2::3] = (marker + self._names[directory] for directory in parts[2::3])
        return b"".join(parts)

    def map_argument(self, argument: str, *, marked: bool = True) -> str:
        """Replace the directories anywhere in `argument`."""
        if not any(directory in argument for directory in self.directories):
            return argument
        return os.fsdecode(self.map_text(os.fsencode(argument), marked=marked))

    def encode_path(self, path: str) -> str:
        """Return a form of `path` that `decode_path` turns into another variant's equivalent."""
        for index in reversed(range(len(self.directories))):
            if path.startswith(directory := self.directories[index]):
                return f"{_MARKER}{index}{path[len(directory) :]}"
        return path

    def decode_path(self, encoded_path: str) -> str:
        if not encoded_path.startswith(_MARKER):
            return encoded_path
        return self.directories[int(encoded_path[1])] + encoded_path[2:]
