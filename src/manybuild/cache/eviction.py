"""Enforce the cache's size limit by evicting the least recently used entries."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from manybuild.cache import ownership
from manybuild.cache.directory import Cache
from manybuild.cache.inventory import COMPLETE_MARKER
from manybuild.config.sizes import parse_size
from manybuild.errors import UsageError

_logger = logging.getLogger(__name__)

DEFAULT_SIZE_LIMIT = "50 GB"
_PRUNE_INTERVAL_SECONDS = 6 * 3600  # Scanning the cache requires several seconds.


class EvictionEntry(Struct, frozen=True):
    """The unit of eviction: an object, a prefix, or a project's build directories."""

    kind: str
    path: Path
    last_used_time: float
    bytes_by_inode: dict[int, int]  # Prefixes and downloads share files through hard links.


def get_cache_size_limit(override: str | None = None) -> int:
    """Return the limit in bytes: `override`, else `MANYBUILD_CACHE_LIMIT`, else the default."""
    size_text = override or os.environ.get("MANYBUILD_CACHE_LIMIT") or DEFAULT_SIZE_LIMIT
    try:
        return parse_size(size_text)
    except ValueError:
        source = "--prune" if override else "MANYBUILD_CACHE_LIMIT"
        raise UsageError(
            f"invalid size {size_text!r} in {source}",
            "Use a number and a unit, such as 50GB or 1.5GiB.",
        ) from None


def _scan_entry(kind: str, path: Path, last_used_time: float | None = None) -> EvictionEntry:
    descendants = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    statuses = [file.lstat() for file in (descendants if path.is_dir() else [path])]
    timestamp_path = path / COMPLETE_MARKER if (path / COMPLETE_MARKER).exists() else path
    bytes_by_inode = {status.st_ino: status.st_blocks * 512 for status in statuses}
    return EvictionEntry(
        kind,
        path,
        timestamp_path.stat().st_mtime if last_used_time is None else last_used_time,
        bytes_by_inode,
    )


def list_cache_entries(cache: Cache) -> Iterator[EvictionEntry]:
    yield from (
        _scan_entry("objects", path) for path in ownership.list_objects(cache.objects_directory)
    )
    for kind, directory in {
        "build folders": cache.builds_directory,
        "sources": cache.sources_directory,
    }.items():
        paths = ownership.list_subdirectories(directory, cache.locks_directory)
        yield from (_scan_entry(kind, path) for path in paths)
    # A download is retained as long as the most recently used prefix that has hard links to it.
    package_use_times: dict[str, float] = {}
    venv_use_time = 0.0
    for path in ownership.list_subdirectories(cache.toolchains_directory, cache.locks_directory):
        yield (entry := _scan_entry("toolchains", path))
        if path.name.startswith("venv-"):
            venv_use_time = max(venv_use_time, entry.last_used_time)
        for record in path.glob("conda-meta/*.json"):
            package_use_times[record.stem] = max(
                package_use_times.get(record.stem, 0), entry.last_used_time
            )
    for directory in ownership.list_downloads(cache.downloads_directory):
        if directory.name != "conda":
            yield _scan_entry("downloads", directory, venv_use_time + 1)
            continue
        for path in directory.glob("*/"):
            yield _scan_entry(
                "downloads",
                path,
                package_use_times[path.name] + 1 if path.name in package_use_times else None,
            )


def get_total_size(entries: Iterable[EvictionEntry]) -> int:
    return sum(
        {inode: size for entry in entries for inode, size in entry.bytes_by_inode.items()}.values()
    )


def prune_cache(cache: Cache, max_bytes: int) -> list[EvictionEntry]:
    """Evict entries until `cache` fits in `max_bytes`, and return the evicted entries.

    The caller must hold the cache lock exclusively.
    """
    newest_first = sorted(
        list_cache_entries(cache), key=lambda entry: entry.last_used_time, reverse=True
    )
    seen_inodes: set[int] = set()
    total_bytes, evicted_entries = 0, []
    for entry in newest_first:
        total_bytes += sum(
            size for inode, size in entry.bytes_by_inode.items() if inode not in seen_inodes
        )
        seen_inodes.update(entry.bytes_by_inode)
        if total_bytes > max_bytes and not ownership.is_foreign_object(
            entry.path, cache.objects_directory
        ):
            evicted_entries.append(entry)
    _logger.info(
        "evicting %d of %d entries from %s: it has %d bytes, and the limit is %d",
        len(evicted_entries),
        len(newest_first),
        cache.root,
        total_bytes,
        max_bytes,
    )
    for entry in reversed(evicted_entries):
        _logger.debug("evicting %s", entry.path)
        cache.remove_entry(entry.path)
    return evicted_entries


def prune_if_due(cache: Cache, max_bytes: int) -> None:
    """Prune `cache` to `max_bytes` after a build, if the prune interval has elapsed.

    If another run is using the cache, pruning is deferred to a later build.
    """
    timestamp_file = cache.root / "pruned"
    if not timestamp_file.exists():
        timestamp_file.touch()
    elif time.time() - timestamp_file.stat().st_mtime > _PRUNE_INTERVAL_SECONDS:
        with suppress(BlockingIOError), cache.acquire_lock("cache", wait=False):
            prune_cache(cache, max_bytes)
            timestamp_file.touch()
