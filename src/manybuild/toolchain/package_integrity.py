"""Verify an extracted conda package against its file list. rattler does not verify its cache."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from manybuild.util.files import hash_file, remove_tree


class _PathEntry(Struct):
    path: str = field(name="_path")
    path_type: str
    sha256: str | None = None


class _PathsJson(Struct):
    paths: list[_PathEntry]


def remove_if_corrupted(package_directory: Path, *, hash_all_files: bool) -> None:
    """Remove `package_directory` if any of its files are missing or modified.

    Prefixes hard-link its files, so a write in a prefix corrupts the package too.
    """
    if (package_directory / "info").exists() and not _is_intact(package_directory, hash_all_files):
        with suppress(FileNotFoundError):  # Another thread or run has already removed it.
            remove_tree(
                package_directory.rename(
                    package_directory.with_name(f".damaged-{os.urandom(6).hex()}")
                )
            )


def _is_intact(package_directory: Path, hash_all_files: bool) -> bool:
    try:
        extraction_time_ns = package_directory.stat().st_mtime_ns
        msgspec.json.decode((package_directory / "info/index.json").read_bytes())
        listing = msgspec.json.decode(
            (package_directory / "info/paths.json").read_bytes(), type=_PathsJson
        )
        for file in (file for file in listing.paths if file.path_type == "hardlink"):
            status = os.lstat(path := f"{package_directory}/{file.path}")
            # Extraction preserves each file's build-time mtime, so a later mtime indicates a write.
            needs_hash = (
                hash_all_files or status.st_mtime_ns >= extraction_time_ns or not status.st_size
            )
            is_hashable = file.sha256 and stat.S_ISREG(status.st_mode)
            if needs_hash and is_hashable and hash_file(path) != file.sha256:
                return False
    except FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeError:
        return False
    return True
