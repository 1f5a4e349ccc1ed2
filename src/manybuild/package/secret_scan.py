"""Reject artifacts that contain the values of `build.secrets`."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from manybuild.binary import compressed_streams
from manybuild.binary.archive_reader import ARCHIVE_ERRORS
from manybuild.binary.artifact import iterate_entries
from manybuild.errors import create_diagnosed_error
from manybuild.util.redaction import get_search_patterns

_MAX_NESTING_DEPTH = 4  # As for an object's debug section, in a static library, in a .tar.gz.
_MAX_MEMORY_BYTES = 1 << 24


def reject_secrets(artifact: Path, variable_names: Sequence[str]) -> None:
    """Delete `artifact` and raise `secret-in-artifact` if a member or its path contains a secret.

    The secrets are the values of the environment variables `variable_names`.
    """
    if not (patterns := get_search_patterns(variable_names)):
        return
    for entry in iterate_entries(artifact):
        paths = os.fsencode(f"{entry.path}\0{entry.link_target}")
        if name := _find_secret([paths], patterns) or _find_secret(entry.read_chunks(), patterns):
            artifact.unlink()
            raise create_diagnosed_error(
                "secret-in-artifact",
                f"the build wrote the value of {name} into {entry.path}",
                "Prevent the build from embedding the value. If the value is public, "
                "set it in build.env instead of build.secrets.",
            )


def _find_secret(
    chunks: Iterable[bytes], patterns: Mapping[bytes, str], depth: int = 0
) -> str | None:
    """Return the variable name of a pattern in `chunks`, or in compressed data nested in them."""
    chunks = iter(chunks)
    head = next(chunks, b"")
    is_container = depth < _MAX_NESTING_DEPTH and compressed_streams.is_container(head)
    overlap, window = max(map(len, patterns)), b""
    with tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES) as file:
        for chunk in chain([head], chunks):
            window = window[-overlap:] + chunk
            if name := next((name for value, name in patterns.items() if value in window), None):
                return name
            if is_container:
                file.write(chunk)
        if is_container:
            # A data file may merely begin with a container's magic number.
            with suppress(*ARCHIVE_ERRORS):
                for stream in compressed_streams.iterate_streams(file):
                    if name := _find_secret(stream, patterns, depth + 1):
                        return name
    return None
