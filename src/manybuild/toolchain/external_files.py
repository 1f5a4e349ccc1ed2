"""Hash the files outside the checkout and the cache that a build depends on."""

import os
import re
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from urllib.parse import unquote

from manybuild.cache.directory import Cache
from manybuild.util.files import hash_file, hash_value

# A directory with more entries is not scanned, and is treated as changed in every run.
MAX_DIRECTORY_ENTRIES = 200_000
# A larger directory is hashed by its files' sizes and timestamps.
MAX_CONTENT_FILES = 1000
MAX_CONTENT_BYTES = 16 << 20

_IGNORED_TREES = ("/dev/", "/proc/", "/sys/", "/run/")
_IGNORED_DIRECTORIES = ("/", "/tmp", "/var", "/var/tmp", "/home", "/opt", "/etc")
_IGNORED_NAMES = (".git", "__pycache__")
# These directories are not scanned recursively: their subdirectories belong to unrelated packages.
# A build that uses a subdirectory specifies its path.
_SYSTEM_DIRECTORY = re.compile(r"(/usr(/local)?)?(/(s?bin|share|lib(32|64|exec)?(/[^/]*-gnu)?))?")
_PATH_START = re.compile(
    r"""(?:(?:^|(?<=[\s=:;,'"(<@`]))(?:-[A-Za-z]+|-?-sysroot)?|file://)(?=/)"""
)
_PATH_END = re.compile(r"""[\s:;,'"()<>|&`#]|$""")
_REDIRECTION = re.compile(r""">\s*['"]?$""")


def find_paths(text: str) -> Iterator[str]:
    """Yield the absolute paths in a setting's value, shell command or compiler argument."""
    for match in _PATH_START.finditer(text):
        start = match.end()
        if text.startswith("//", start) or _REDIRECTION.search(text, max(start - 8, 0), start):
            continue  # The host of a URL, or an output file.
        # A path can contain a delimiter, such as a space, so each delimiter may end the path.
        candidates = [
            text[start : end.start()] for end in islice(_PATH_END.finditer(text, start), 8)
        ]
        if match[0] == "file://":
            candidates = list(map(unquote, candidates))
        # The escaped space of a shell command, or of a ninja file.
        paths = [re.sub(r"[\\$] ", " ", candidate) for candidate in candidates]
        yield next(filter(os.path.exists, reversed(paths)), paths[0])


def exclude_covered_files(files: Iterable[str], paths: Iterable[str]) -> set[str]:
    """Return the `files` that are not covered by the hash of a directory in `paths`."""
    directories = {os.path.normpath(path) for path in paths} - set(_IGNORED_DIRECTORIES)
    trees = tuple(f"{path}/" for path in directories if not _SYSTEM_DIRECTORY.fullmatch(path))
    resolved_files = (os.path.realpath(file) if "/../" in file else file for file in files)
    return {
        file
        for file in resolved_files
        if os.path.isfile(file)
        and not file.startswith(trees)
        and os.path.dirname(file) not in directories
    }


class ExternalFiles:
    """A per-run cache of path hashes. A file that changes during a build invalidates that build."""

    def __init__(self, cache: Cache) -> None:
        cache_directories = (
            cache.root,
            cache.objects_directory,
            cache.builds_directory,
            cache.toolchains_directory,
        )
        self._excluded_trees = (
            *_IGNORED_TREES,
            *(
                f"{path}/"
                for directory in cache_directories
                for path in (directory, directory.resolve())
            ),
        )
        self._digests: dict[str, str] = {}
        self._lock = threading.Lock()
        self._start_time = time.time()

    def get_digests(self, paths: Iterable[str]) -> dict[str, str]:
        """Return the hash of each of `paths` that exists and is external."""
        digests = {}
        for path in sorted({os.path.normpath(path) for path in paths}):
            if path in _IGNORED_DIRECTORIES or f"{path}/".startswith(self._excluded_trees):
                continue
            with self._lock:
                if path not in self._digests:
                    self._digests[path] = self._compute_digest(path)
            if self._digests[path]:
                digests[path] = self._digests[path]
        return digests

    def _compute_digest(self, path: str) -> str:
        if not os.path.isdir(path):
            return self._hash_file(path)
        entries = self._list_files(
            path, recursive=not _SYSTEM_DIRECTORY.fullmatch(path), visited_inodes=set()
        )
        files = dict(islice(entries, MAX_DIRECTORY_ENTRIES + 1))
        if len(files) > MAX_DIRECTORY_ENTRIES:
            return os.urandom(16).hex()
        total_bytes = sum(status.st_size for status in files.values())
        if len(files) <= MAX_CONTENT_FILES and total_bytes <= MAX_CONTENT_BYTES:
            return hash_value(ascii(sorted((name, self._hash_file(name)) for name in files)))
        statuses = ((name, s.st_size, s.st_mtime_ns, s.st_ino) for name, s in files.items())
        return hash_value(ascii(sorted(statuses)))

    def _list_files(
        self, directory: str, *, recursive: bool, visited_inodes: set[tuple[int, int]]
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files in `directory`, following symlinks except to `visited_inodes`."""
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError:  # The build cannot list `directory` either.
            return
        for entry in entries:
            try:
                status = entry.stat()
            except OSError:
                continue
            if not stat.S_ISDIR(status.st_mode):
                yield entry.path, status
            elif (
                recursive
                and entry.name not in _IGNORED_NAMES
                and not f"{entry.path}/".startswith(self._excluded_trees)
                and (status.st_dev, status.st_ino) not in visited_inodes
            ):
                visited_inodes.add((status.st_dev, status.st_ino))
                yield from self._list_files(
                    entry.path, recursive=True, visited_inodes=visited_inodes
                )

    def _hash_file(self, path: str) -> str:
        """Return the hash of `path`, or "" unless it is a readable regular file."""
        with suppress(OSError, ValueError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                # A build in this run may have read the previous content.
                is_new = self._start_time < status.st_mtime < time.time()
                return os.urandom(16).hex() if is_new else hash_file(path)
        return ""
