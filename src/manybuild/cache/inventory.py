"""The recorded state of a cache directory, against which modifications are detected.

A comparison reads no file whose status is unchanged, so it costs one `lstat` for each entry.
"""

import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
lazy from isal.isal_zlib import crc32

from manybuild.util.files import write_atomic

COMPLETE_MARKER = ".manybuild-complete"
LARGE_FILE_BYTES = 1 << 20

_BYTECODE_DIRECTORY = b"/__pycache__"
# Python writes to the first at any time. No build reads the others, which hold half of all files.
_EXCLUDED_DIRECTORIES = (
    *(_BYTECODE_DIRECTORY, b"/share/doc", b"/share/man", b"/terminfo", b"/Help"),
    b"/share/bazel/install",  # Bazel updates its mtime in every run, and checks its files itself.
)
_COMPARED_MODE_BITS = 0o170000 | stat.S_IRWXU  # The type, and the bits that no umask clears.
_TIMESTAMP_MARGIN_SECONDS = 0.02  # File timestamps come from a coarser clock than time.time().
_scan_lock = threading.Lock()  # Threads that alternate at each system call are slower than one.


class _FileRecord(Struct, array_like=True, gc=False):
    mode: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    checksum: int | None


class Inventory:
    def __init__(self, directory: Path, records: dict[bytes, _FileRecord]) -> None:
        self.directory, self._records = directory, records
        self._root = os.fsencode(directory)
        self.start_time = time.time() - _TIMESTAMP_MARGIN_SECONDS
        self._comparison_time = 0.0
        self._modified_paths: list[Path] = []

    @classmethod
    def from_directory(cls, directory: Path, *, with_checksums: bool) -> Inventory:
        root, records = os.fsencode(directory), {}
        for path in (root, *_list_tree(root)):
            status = os.lstat(path)
            checksum = _compute_checksum(path, status) if with_checksums else None
            records[path[len(root) :]] = _create_record(status, checksum)
        return cls(directory, records)

    @classmethod
    def load_saved(cls, directory: Path) -> Inventory | None:
        """Return the inventory that is saved in `directory`, or None if absent or corrupted."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            content = (directory / COMPLETE_MARKER).read_bytes()
            return cls(directory, msgspec.msgpack.decode(content, type=dict[bytes, _FileRecord]))
        return None

    def write_marker(self) -> None:
        write_atomic(self.directory / COMPLETE_MARKER, msgspec.msgpack.encode(self._records))

    def verify_content(self) -> bool:
        """Return whether the names, modes and contents are the recorded ones.

        Timestamps may differ, as after a CI service restores the cache. The new ones are saved.
        """
        with _scan_lock:
            modified_paths, has_new_status = self._compare_records(compare_timestamps=False)
        if has_new_status and not modified_paths:
            self.write_marker()
        return not modified_paths

    def find_modified_paths(self) -> list[Path]:
        """Return the paths that were written, added or removed, even if since restored."""
        request_time = time.monotonic()
        with _scan_lock:
            # One comparison serves all threads that were waiting when it started.
            if self._comparison_time <= request_time:
                self._comparison_time = time.monotonic()
                self._modified_paths = self._compare_records(compare_timestamps=True)[0]
            return self._modified_paths

    def _compare_records(self, *, compare_timestamps: bool) -> tuple[list[Path], bool]:
        modified_paths, has_new_status = [], False
        for name, record in self._records.items():
            path = self._root + name
            try:
                status = os.lstat(path)
                if (
                    status.st_ctime_ns == record.ctime_ns
                    and status.st_mtime_ns == record.mtime_ns
                    and status.st_size == record.size
                    and status.st_ino == record.inode
                ):
                    continue
                was_written = compare_timestamps and self._was_written(name, record, status)
                if not was_written and self._has_same_content(name, record, status):
                    self._records[name] = _create_record(status, record.checksum)
                    has_new_status |= bool(name)  # Saving changes the root's status.
                    continue
            except FileNotFoundError, NotADirectoryError, IsADirectoryError:
                pass
            modified_paths.append(Path(os.fsdecode(path)))
        return modified_paths, has_new_status

    def _was_written(self, name: bytes, record: _FileRecord, status: os.stat_result) -> bool:
        has_same_mtime = status.st_mtime_ns == record.mtime_ns
        if not stat.S_ISDIR(status.st_mode):
            return not has_same_mtime or status.st_ino != record.inode
        if has_same_mtime:  # On overlayfs, a directory's inode number is not constant.
            return False
        with suppress(FileNotFoundError):
            # A new bytecode directory changes its parent's mtime.
            if os.lstat(self._root + name + _BYTECODE_DIRECTORY).st_mtime >= self.start_time:
                return False
        return bool(name)

    def _has_same_content(self, name: bytes, record: _FileRecord, status: os.stat_result) -> bool:
        path = self._root + name
        if (status.st_mode ^ record.mode) & _COMPARED_MODE_BITS:
            return False
        if stat.S_ISDIR(status.st_mode):
            return all(e.path[len(self._root) :] in self._records for e in _list_directory(path))
        if status.st_size != record.size:
            return False
        if status.st_mtime_ns == record.mtime_ns:
            # Each new hard link changes the ctime, so large files would be read again and again.
            if status.st_size >= LARGE_FILE_BYTES:
                return True
            if record.checksum is None:
                return status.st_nlink > 1
        return _compute_checksum(path, status) == record.checksum


def _create_record(status: os.stat_result, checksum: int | None) -> _FileRecord:
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return _FileRecord(status.st_mode, status.st_ino, status.st_size, *times, checksum)


def _list_directory(directory: bytes) -> list[os.DirEntry[bytes]]:
    return [
        entry
        for entry in os.scandir(directory)
        if not entry.path.endswith(_EXCLUDED_DIRECTORIES)
        and not entry.name.startswith(b".manybuild-")
    ]


def _list_tree(directory: bytes) -> Iterator[bytes]:
    for entry in _list_directory(directory):
        yield entry.path
        if entry.is_dir(follow_symlinks=False):
            yield from _list_tree(entry.path)


def _compute_checksum(path: bytes, status: os.stat_result) -> int:
    if stat.S_ISLNK(status.st_mode):
        return crc32(os.readlink(path))
    checksum = 0
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                checksum = crc32(chunk, checksum)
    return checksum
