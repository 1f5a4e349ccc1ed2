"""Hashing, atomic writes and other file system helpers."""

import hashlib
import os
import shutil
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
lazy import socket

import msgspec
lazy from psutil import pid_exists

from manybuild.util.run_cache import cache_per_run

_STALE_TEMP_FILE_SECONDS = 24 * 3600
_SEARCH_CHUNK_BYTES = 1 << 18


def hash_value(value: object) -> str:
    """Return the SHA-256 of any msgspec-encodable `value`, independent of key order."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def hash_file(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contains_any(path: Path, needles: Collection[bytes]) -> bool:
    """Return whether the file at `path` contains any of `needles`.

    The file is searched in chunks: a single search would hold the GIL, and so delay Ctrl-C.
    """
    overlap, window = max(map(len, needles), default=0), b""
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_SEARCH_CHUNK_BYTES):
            window = window[-overlap:] + chunk
            if any(needle in window for needle in needles):
                return True
    return False


@contextmanager
def annotate_os_error(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an `OSError` that has none.

    A failed write reports no filename, so its error would not identify the full disk.
    """
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def open_atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and atomically rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_temp_files(path.parent)
    temp_path = path.with_name(
        f".manybuild-{_get_pid_namespace_id()}-{os.getpid()}-{os.urandom(6).hex()}.partial"
    )
    try:
        with annotate_os_error(path):
            yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


@cache
def _get_pid_namespace_id() -> str:
    """Return an ID for this host and PID namespace. Several hosts can share a directory."""
    namespace_inode = os.path.realpath("/proc/self/ns/pid").split(":")[-1]
    return hash_value([socket.gethostname(), namespace_inode])[:8]


@cache_per_run
def _remove_stale_temp_files(directory: Path) -> None:
    """Remove the temporary files of `open_atomic` in `directory` whose process was killed."""
    for temp_path in directory.glob(".manybuild-*-*-*.partial"):
        _, namespace_id, pid, *_ = temp_path.name.split("-")
        with suppress(OSError, ValueError):
            has_exited = namespace_id == _get_pid_namespace_id() and not pid_exists(int(pid))
            if has_exited or time.time() - temp_path.lstat().st_ctime > _STALE_TEMP_FILE_SECONDS:
                temp_path.unlink()


def write_atomic(path: Path, content: bytes) -> None:
    with open_atomic(path) as temp_path:
        temp_path.write_bytes(content)


def write_script(path: Path, body: str) -> None:
    path.unlink(missing_ok=True)  # `path` may be a symlink into a toolchain.
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def remove_tree(path: Path) -> None:
    """Remove `path` recursively if it exists, including read-only subdirectories."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(stat.S_IRWXU)
        for parent, subdirectories, _ in os.walk(path):
            for subdirectory in subdirectories:
                if not Path(parent, subdirectory).is_symlink():
                    Path(parent, subdirectory).chmod(stat.S_IRWXU)
        shutil.rmtree(path)
