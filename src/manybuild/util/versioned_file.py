"""Read and write files that have a format version."""

from pathlib import Path

import msgspec
from msgspec import Struct

from manybuild.errors import UsageError
from manybuild.util.files import write_atomic


class _VersionHeader(Struct):
    version: int


def require_supported_version(path: Path, version: object, max_version: int) -> None:
    if isinstance(version, int) and version > max_version:
        raise UsageError(
            f"{path} has format version {version}, but this manybuild supports up to {max_version}",
            "Upgrade manybuild.",
        )


def read_versioned_json[Stored: Struct](
    path: Path, struct_type: type[Stored], max_version: int
) -> Stored | None:
    """Decode `path` as `struct_type`, or return None if it is missing or corrupted.

    Raises `UsageError` if its format version exceeds `max_version`.
    """
    try:
        content = path.read_bytes()
        require_supported_version(
            path, msgspec.json.decode(content, type=_VersionHeader).version, max_version
        )
        return msgspec.json.decode(content, type=struct_type)
    except FileNotFoundError, msgspec.DecodeError, UnicodeError:
        return None


def write_json(path: Path, value: Struct) -> None:
    write_atomic(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")
