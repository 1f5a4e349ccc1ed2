"""The record of a variant's compile and link calls, including the failed ones."""

import os
from collections.abc import Collection, Sequence

from msgspec import Struct


class CompiledSource(Struct, frozen=True, kw_only=True):
    path: str
    cpu_options: tuple[str, ...]
    extra_extensions: frozenset[str]  # Enabled by `cpu_options`, above the baseline.


class FailedCall(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    output: bytes  # The command's stdout and stderr.


class CallHistory:
    """A variant's compiles and links. `sources` and `failures` omit configure probes.

    All paths are absolute.
    """

    def __init__(self) -> None:
        self.sources: list[CompiledSource] = []
        # By output name: the sources of each binary whose object files are all known.
        self.binaries: dict[str, list[CompiledSource]] = {}
        # By source, or by output name for a link. A later call that succeeds removes the entry.
        self.failures: dict[str, FailedCall] = {}
        self._objects: dict[str, CompiledSource] = {}

    def add_object(self, source: CompiledSource, object_path: str) -> None:
        self._objects[object_path] = source

    def add_link(
        self, output_path: str, sources: Sequence[CompiledSource], object_paths: Sequence[str]
    ) -> None:
        if all(path in self._objects for path in object_paths):
            linked_sources = [self._objects[path] for path in object_paths]
            self.binaries[os.path.basename(output_path)] = [*sources, *linked_sources]

    def add_shipped_sources(self, shipped_names: Collection[str]) -> None:
        """Add the sources of the `shipped_names` binaries that were built in a temporary directory.

        Until a binary is packaged, such a build cannot be distinguished from a configure probe.
        """
        shipped_sources = {s for name in shipped_names for s in self.binaries.get(name, ())}
        self.sources += shipped_sources.difference(self.sources)
