"""The cache directory that all of a user's projects and runs share, and its locks.

The locks use flock directly, because filelock has no shared flock: its read-write locks use SQLite
or marker files, which would not exclude a run of a released version.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import fcntl

from manybuild.cache import location, ownership
from manybuild.cache.inventory import COMPLETE_MARKER, Inventory
from manybuild.util import process_scope
from manybuild.util.files import remove_tree
lazy from manybuild.util import process

_logger = logging.getLogger(__name__)

_MAX_LOCK_POLL_SECONDS = 0.1


class Cache:
    def __init__(self, root: Path, objects_directory: Path | None = None) -> None:
        self.root = root
        self.builds_directory = root / "work"  # Build directories, by project and variant.
        self.sources_directory = root / "sources"  # Unpacked sdists and clones.
        self.objects_directory = objects_directory or root / "objects"
        self.toolchains_directory = root / "toolchains"  # Installed prefixes and derived files.
        # The solver's result for each requirement list.
        self.solutions_directory = root / "solutions"
        self.downloads_directory = root / "downloads"
        self.locks_directory = root / "locks"
        self._verified_inventories: dict[Path, Inventory] = {}

    @classmethod
    def from_environment(cls) -> Cache:
        """Return the cache that `MANYBUILD_CACHE` and `MANYBUILD_OBJECT_CACHE` select."""
        # A CI job persists one project's objects between runs, but not the toolchains.
        object_cache_root = os.environ.get("MANYBUILD_OBJECT_CACHE")
        objects_directory = (
            Path(object_cache_root).expanduser().resolve() / "objects"
            if object_cache_root
            else None
        )
        cache = cls(location.get_cache_root(), objects_directory)
        ownership.claim_directory(cache.downloads_directory, "MANYBUILD_CACHE")
        env_var = "MANYBUILD_OBJECT_CACHE" if object_cache_root else "MANYBUILD_CACHE"
        ownership.claim_directory(cache.objects_directory, env_var)
        return cache

    @contextmanager
    def acquire_lock(
        self,
        name: str,
        *,
        shared: bool = False,
        wait: bool = True,
        on_wait: Callable[[], None] | None = None,
    ) -> Iterator[None]:
        """Hold the file lock `name`, which excludes other threads and processes.

        The kernel releases it if the holder is killed. If it is already held, call `on_wait` once
        and poll, or raise `BlockingIOError` if `wait` is false.
        """
        path = self.locks_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        poll_interval, has_waited = 0.001, False
        with path.open("a") as file, process_scope.mark_waiting():
            while True:  # A thread blocked in flock could not be cancelled.
                try:
                    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not wait:
                        raise
                if not has_waited:
                    has_waited = True
                    _logger.info("waiting for the lock %s", path)
                    if on_wait:
                        on_wait()
                process.raise_if_stopping()
                time.sleep(poll_interval := min(1.5 * poll_interval, _MAX_LOCK_POLL_SECONDS))
            yield

    def get_or_create(self, directory: Path, populate: Callable[[Path], None]) -> Path:
        """Return `directory`, creating it with `populate` unless an intact copy exists."""
        return self.get_inventory(directory, populate).directory

    def get_inventory(
        self,
        directory: Path,
        populate: Callable[[Path], None],
        before_repair: Callable[[float], None] = lambda _: None,
    ) -> Inventory:
        """Verify `directory` once per run, and create it with `populate` if absent or modified.

        `before_repair` receives the time at which a modified directory was last verified as intact.
        """
        marker = directory / COMPLETE_MARKER
        if (inventory := self._verified_inventories.get(directory)) and marker.exists():
            return inventory
        with self.acquire_lock(directory.name):
            if (inventory := self._verified_inventories.get(directory)) and marker.exists():
                return inventory
            inventory = Inventory.load_saved(directory)
            if not (inventory and inventory.verify_content()):
                if marker.exists():
                    _logger.info("%s has been modified; reinstalling it", directory)
                    before_repair(marker.stat().st_mtime)
                    marker.unlink()
                remove_tree(directory)
                directory.mkdir(parents=True)
                populate(directory)
                inventory = Inventory.from_directory(directory, with_checksums=True)
                inventory.write_marker()
            os.utime(marker)  # For eviction.
            self._verified_inventories[directory] = inventory
        return inventory

    def invalidate_inventory(self, directory: Path) -> None:
        """Force the next access to `directory` to verify it again."""
        self._verified_inventories.pop(directory, None)

    def remove_entry(self, path: Path) -> None:
        """Remove `path`, so that an interruption leaves no partial entry that appears complete."""
        if not path.is_dir():
            path.unlink(missing_ok=True)
            return
        trash = path.with_name(".manybuild-trash")  # A sibling, so on the same file system.
        with self.acquire_lock("trash"):
            remove_tree(trash)
            if path.exists():
                remove_tree(path.rename(trash))
