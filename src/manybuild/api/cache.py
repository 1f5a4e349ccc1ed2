"""Measure, prune and clean the cache directory."""

import logging
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from msgspec import Struct

from manybuild.api.events import Notice, NoticeHandler, ignore_event
from manybuild.api.plan import PlanOptions, plan_matrix
from manybuild.cache import eviction, ownership
from manybuild.cache.directory import Cache
from manybuild.project.locate import get_project_cache_key

_logger = logging.getLogger(__name__)


class CacheUsage(Struct, frozen=True, kw_only=True):
    path: Path
    total_bytes: int  # Hard-linked files are counted once.
    limit_bytes: int
    bytes_by_kind: dict[str, int]


def get_cache_usage(*, on_event: NoticeHandler = ignore_event) -> CacheUsage:
    """Measure the cache. If builds are running, notify `on_event` and wait for them."""
    cache, limit_bytes = Cache.from_environment(), eviction.get_cache_size_limit()
    with cache.acquire_lock("cache", on_wait=_create_wait_callback(on_event)):
        _logger.info("scanning %s", cache.root)
        entries = list(eviction.list_cache_entries(cache))
    return CacheUsage(
        path=cache.root,
        total_bytes=eviction.get_total_size(entries),
        limit_bytes=limit_bytes,
        bytes_by_kind={
            kind: eviction.get_total_size(entry for entry in entries if entry.kind == kind)
            for kind in dict.fromkeys(entry.kind for entry in entries)
        },
    )


def prune_cache(
    max_size: int | str | None = None, *, on_event: NoticeHandler = ignore_event
) -> tuple[Path, ...]:
    """Evict the least recently used entries down to `max_size`, and return their paths.

    `max_size` is a byte count or a size such as `10GB`. The default is the cache's size limit.
    If builds are running, notify `on_event` and wait for them.
    """
    max_bytes = max_size if isinstance(max_size, int) else eviction.get_cache_size_limit(max_size)
    cache = Cache.from_environment()
    with cache.acquire_lock("cache", on_wait=_create_wait_callback(on_event)):
        return tuple(entry.path for entry in eviction.prune_cache(cache, max_bytes))


def clean_cache(
    options: PlanOptions | None = None,
    *,
    objects: bool = False,
    everything: bool = False,
    on_event: NoticeHandler = ignore_event,
) -> tuple[Path, ...]:
    """Remove the build directories of the variants of `options`, and return their paths.

    `objects` also empties the object cache. `everything` removes objects, toolchains, downloads and
    the build directories of all projects. If builds are running, notify `on_event` and wait.
    """
    options = options or PlanOptions()
    cache, key = Cache.from_environment(), get_project_cache_key(str(options.project))
    removes_shared_entries = objects or everything
    on_wait = _create_wait_callback(on_event)
    with (
        cache.acquire_lock("cache", shared=not removes_shared_entries, on_wait=on_wait),
        cache.acquire_lock(f"project-{key}", on_wait=on_wait),
    ):
        build_directories = _list_build_directories(cache.builds_directory / key, options)
        removed_directories = [directory for directory in build_directories if directory.exists()]
        for directory in removed_directories:
            _logger.info("removing %s", directory)
            cache.remove_entry(directory)
        if removes_shared_entries:
            removed_directories += _remove_shared_entries(cache, objects_only=not everything)
    return tuple(removed_directories)


def _create_wait_callback(on_event: NoticeHandler) -> Callable[[], None]:
    return lambda: on_event(Notice("waiting for a build to finish"))


def _list_build_directories(work_directory: Path, options: PlanOptions) -> list[Path]:
    if options.shard:
        return [work_directory / recipe.id for recipe in plan_matrix(options).recipes]
    if options.only:
        return [
            path
            for path in work_directory.glob("*/")
            if any(fnmatchcase(path.name, glob) for glob in options.only)
        ]
    return [work_directory]


def _remove_shared_entries(cache: Cache, *, objects_only: bool) -> list[Path]:
    """Remove the shared entries of `cache`, and return the directories that contained any."""
    entries: dict[Path, Iterable[Path]] = {
        cache.objects_directory: (
            path
            for path in ownership.list_objects(cache.objects_directory)
            if not ownership.is_foreign_object(path, cache.objects_directory)
        )
    }
    if not objects_only:
        for directory in (
            cache.builds_directory,
            cache.sources_directory,
            cache.toolchains_directory,
        ):
            entries[directory] = ownership.list_subdirectories(directory, cache.locks_directory)
        entries[cache.solutions_directory] = ownership.list_solutions(
            cache.solutions_directory, cache.locks_directory
        )
        entries[cache.downloads_directory] = ownership.list_downloads(cache.downloads_directory)
    owned_paths = {directory: list(paths) for directory, paths in entries.items()}
    for path in chain.from_iterable(owned_paths.values()):
        _logger.debug("removing %s", path)
        cache.remove_entry(path)
    return [directory for directory, paths in owned_paths.items() if paths]
