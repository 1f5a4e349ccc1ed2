"""Content hashes of the files that compilers read, computed once for each version of a file."""

import hashlib
import os
import re
import stat
from pathlib import Path

from msgspec import Struct

from manybuild.compile import tracer
from manybuild.compile.errors import UncacheableError
from manybuild.compile.tracer import FileVersion

_DIRECTIVES_ONLY = re.compile(
    rb"(?:\s++|(?:#|//)(?:[^\r\n\\]++|\\\r?\n|\\)*+|/\*.*?\*/)*+", re.DOTALL
)
TIME_MACRO = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")
_MAX_SOURCE_BYTES = 16 << 20  # A larger file is hashed in chunks, and not classified.


class FileHash(Struct, frozen=True):
    digest: str
    has_tokens: bool = True  # False if it holds only preprocessor directives and comments.
    mentions_time: bool = False  # Whether it contains __DATE__, __TIME__ or __TIMESTAMP__.


class FileHashCache:
    def __init__(self, toolchains_directory: Path) -> None:
        self._toolchains_prefix = f"{toolchains_directory}/"
        self._hashes: dict[FileVersion, FileHash] = {}

    def get_hash(self, path: str, version: FileVersion) -> FileHash:
        """Return the hash of `path`, which must be a regular file that still has `version`."""
        if file_hash := self._hashes.get(version):
            return file_hash
        is_stable = tracer.wait_until_stable(version)
        if not stat.S_ISREG(get_mode(version)):
            raise UncacheableError(f"the compiler read {path}, which is not a regular file")
        try:
            # An installed file, such as gcc's specs, can name the directory it is installed in.
            is_installed = path.startswith(self._toolchains_prefix)
            file_hash = _hash_file(path, self._toolchains_prefix if is_installed else "")
        except OSError as error:
            raise UncacheableError(f"cannot read {path}: {error.strerror}") from None
        require_same_content(path, version, tracer.get_file_version(path))
        if is_stable:
            self._hashes[version] = file_hash
        return file_hash

    def set_digest(self, path: str, digest: str) -> None:
        """Use `digest` as the content hash of `path`, until the file changes."""
        if (version := tracer.get_file_version(path)) and tracer.wait_until_stable(version):
            self._hashes[version] = FileHash(digest)


def get_mode(version: FileVersion) -> int:
    return version[2]


def require_same_content(path: str, before: FileVersion | None, after: FileVersion | None) -> None:
    """Raise `UncacheableError` if `path` was written between the versions `before` and `after`."""
    if before == after:
        return
    # Installers add and remove hard links to a file at any time, which changes its ctime.
    if not (before and after and before[:5] == after[:5] and max(before[6], after[6]) > 1):
        raise UncacheableError(f"{path} changed during the compile")


def _hash_file(path: str, ignored_text: str) -> FileHash:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > _MAX_SOURCE_BYTES:
            return FileHash(hashlib.file_digest(file, "sha256").hexdigest())
        content = file.read()
    if ignored_text:
        content = content.replace(os.fsencode(ignored_text), b"\0")
    return FileHash(
        hashlib.sha256(content).hexdigest(),
        # A line continuation could split the end of a comment.
        has_tokens=b"*\\" in content or not _DIRECTIVES_ONLY.fullmatch(content),
        mentions_time=bool(TIME_MACRO.search(content)),
    )
