"""Resolve libraries and symbols against the other packages of an environment, such as torch."""

import os
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError
from manybuild.binary.elf import ElfFile
from manybuild.toolchain.torch import InstalledTorch
from manybuild.verify import library_families


class LibraryResolver:
    def __init__(self, root: Path, torch: InstalledTorch | None = None) -> None:
        """`root` is site-packages for a wheel, and otherwise the prefix."""
        self.root = root
        self._torch = torch or InstalledTorch(root)

    @cached_property
    def torch_libraries(self) -> dict[str, Path]:
        """The libraries that `import torch` loads, which therefore require no RPATH."""
        root = self._torch.site_packages
        return {
            name: root / directory / name
            for name, directory in self._torch.list_libraries().items()
        }

    def find_library(self, name: str, directories: Iterable[str]) -> Path | None:
        candidates = (self.root / directory / name for directory in directories)
        return next(filter(os.path.isfile, candidates), self.torch_libraries.get(name))

    def filter_unresolved_symbols(self, symbols: set[str], library_paths: list[Path]) -> set[str]:
        """Return the `symbols` that neither `library_paths` nor their dependencies define."""
        torch_paths = [
            path
            for name, path in self.torch_libraries.items()
            if library_families.is_library_in_family(name, library_families.TORCH_GLOBS)
        ]
        queue = list(dict.fromkeys([*library_paths, *torch_paths]))
        for path in queue:
            if not symbols:
                break
            file_stat = path.stat()
            exported, needed_names = _read_exports_and_needed(
                path, file_stat.st_size, file_stat.st_mtime_ns
            )
            symbols = symbols - exported
            dependency_paths = (
                self.find_library(name, [str(path.parent), "lib"]) for name in needed_names
            )
            queue += [
                dependency
                for dependency in dict.fromkeys(dependency_paths)
                if dependency and dependency not in queue
            ]
        return symbols


@lru_cache(maxsize=32)
def _read_exports_and_needed(path: Path, *_identity: int) -> tuple[frozenset[str], list[str]]:
    """Return the exported symbols and DT_NEEDED entries of `path`.

    The result is cached, because many variants link against one torch.
    """
    with path.open("rb") as file:
        try:
            library = ElfFile(BoundedReader(file))
            return library.read_symbols().exported, library.read_dynamic_section().needed
        except CorruptFileError:  # For example, a linker script.
            return frozenset(), []
