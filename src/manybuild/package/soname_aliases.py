"""Store a shared library that has several file names once, so that a process loads it once."""

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from manybuild.binary import elf
from manybuild.package import forwarder, relocate

_LIBRARY_NAME = re.compile(r"(.+)\.so(\.[\w.-]+)?")


def is_shared_library(path: Path) -> bool:
    return bool(
        _LIBRARY_NAME.fullmatch(path.name)
        and path.is_file()
        and elf.read_property(path, lambda file: file.type) == elf.ET_DYN
    )


def create_symlink(path: Path, target: Path) -> None:
    """Replace `path`, if it exists, with a relative symlink to `target`."""
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def symlink_duplicates(root: Path) -> None:
    """Restore the symlinks that a build backend turned into copies, such as libx.so to libx.so.1.

    A copy under an unrelated name is preserved, since a project may require a second instance.
    """
    groups: dict[tuple[Path, int], list[Path]] = defaultdict(list)
    for path in relocate.list_files(root):
        if not path.is_symlink() and is_shared_library(path):
            groups[path.parent, path.stat().st_size].append(path)
    for paths in groups.values():
        while len(paths) > 1:
            first_path, *other_paths = paths
            copies = [
                first_path,
                *(p for p in other_paths if filecmp.cmp(first_path, p, shallow=False)),
            ]
            paths[:] = (path for path in other_paths if path not in copies)
            target = _select_target(copies)
            for path in copies:
                if path != target and _is_alias(path, target):
                    create_symlink(path, target)


def copy_for_wheel(source: Path, destination: Path) -> None:
    """Copy the directory `source`. Only the aliases of shared libraries remain symlinks."""
    names_by_file: dict[Path, list[Path]] = defaultdict(list)

    def copy_file(source_path: str, destination_path: str) -> None:
        shutil.copy2(source_path, destination_path)
        if is_shared_library(Path(source_path)):
            names_by_file[Path(source_path).resolve()].append(Path(destination_path))

    shutil.copytree(source, destination, copy_function=copy_file)
    for file, paths in names_by_file.items():
        # A library's RPATH is relative to its own directory, so prefer the names there.
        directory = destination / os.path.relpath(file.parent, source.resolve())
        target = _select_target([path for path in paths if path.parent == directory] or paths)
        for path in paths:
            if path.name != target.name:  # A forwarder cannot depend on its own name.
                create_symlink(path, target)


def list_symlinks(root: Path) -> dict[Path, Path]:
    """Return the target of each symlink below `root`. Both paths are relative to `root`."""
    return {
        path.relative_to(root): path.resolve().relative_to(root.resolve())
        for path in relocate.list_files(root)
        if path.is_symlink()
    }


def replace_symlinks(root: Path) -> None:
    """Replace the library symlinks in the unpacked wheel `root` with forwarders.

    A symlink that remains is packed as a copy.
    """
    for path, target in list_symlinks(root).items():
        if forwarder.supports_forwarder(root / target):
            forwarder.write_forwarder(root / path, root / target)


def _select_target(paths: Iterable[Path]) -> Path:
    """Return the one of `paths` whose file name is its SONAME, or else the shortest name."""
    return min(paths, key=lambda path: (not _is_named_by_soname(path), len(path.name), path))


def _is_named_by_soname(path: Path) -> bool:
    dynamic = elf.read_dynamic_section(path)
    return bool(dynamic and dynamic.soname == path.name)


def _is_alias(path: Path, target: Path) -> bool:
    """Return whether `path` is an alias of `target`, as libyaml.so is of libyaml-0.so.2.

    libyaml-copy.so is not an alias of libyaml.so.
    """
    stem, target_stem = (file.name.partition(".so")[0] for file in (path, target))
    return stem == target_stem or (_is_named_by_soname(target) and target_stem.startswith(stem))
