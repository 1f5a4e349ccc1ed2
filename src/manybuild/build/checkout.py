"""A run's sources, with the values that are derived from them once, on first use."""

import threading
from functools import cached_property
from pathlib import Path

from manybuild.diagnose import git_lfs, submodules
from manybuild.errors import Finding
from manybuild.project import snapshot
from manybuild.project.snapshot import Sources


class Checkout:
    def __init__(self, sources: Sources, snapshot_directory: Path | None) -> None:
        """`snapshot_directory` is None if `sources` is already a snapshot, sent by a client."""
        self.sources = sources
        self.is_remote = snapshot_directory is None
        self._snapshot_directory = snapshot_directory
        self._snapshot_lock, self._inspection_lock = threading.Lock(), threading.Lock()

    def get_snapshot(self) -> Path:
        """Return a directory with a copy of the sources that later edits do not affect."""
        with self._snapshot_lock:
            return self._snapshot

    def list_submodule_problems(self) -> list[submodules.SubmoduleProblem]:
        with self._inspection_lock:
            return self._submodule_problems

    def find_lfs_pointers(self) -> Finding | None:
        with self._inspection_lock:
            return self._lfs_finding

    @cached_property
    def size_bytes(self) -> int:
        return sum((self.sources.root / name).stat().st_size for name in self.sources.files)

    @cached_property
    def _snapshot(self) -> Path:
        if self._snapshot_directory is None:
            return self.sources.root
        snapshot.create_snapshot(self.sources, self._snapshot_directory)
        return self._snapshot_directory

    @cached_property
    def _submodule_problems(self) -> list[submodules.SubmoduleProblem]:
        return submodules.find_submodule_problems(self.sources)

    @cached_property
    def _lfs_finding(self) -> Finding | None:
        return git_lfs.check_lfs_pointers(self.sources)
