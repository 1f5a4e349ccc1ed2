"""Arrange files in an install prefix by type, never overwriting a file with different content."""

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from manybuild.errors import ManybuildError, create_diagnosed_error
from manybuild.util.files import remove_tree

PREFIX_DIRECTORIES = ("bin", "include", "lib", "lib64", "share")
_LIBRARY_SUFFIX = re.compile(r"\.(a|so(\.\d+)*)$")
_HEADER_SUFFIX = re.compile(r"\.(h|hh|hpp|hxx|cuh|inc|inl)$")


def add_files(files: Iterable[tuple[Path, Path]], prefix: Path) -> None:
    """Copy each (source, relative name) pair: torch/lib/libc10.so becomes lib/libc10.so.

    Different libraries or executables with the same file name retain their directories:
    plugins/png/plugin.so becomes lib/plugins/png/plugin.so.
    """
    groups: dict[Path, list[tuple[Path, Path]]] = defaultdict(list)
    for source, name in files:
        groups[_get_target(source, name, flatten=True)].append((source, name))
    origins: dict[Path, Path] = {}
    for group in groups.values():
        flatten = all(_is_identical(group[0][0], source) for source, _ in group[1:])
        for source, name in group:
            base = _get_target(source, name, flatten=flatten)
            for relative_path in _list_files(source):
                file, target = source / relative_path, prefix / base / relative_path
                if os.path.lexists(target):
                    if _is_identical(file, target):
                        continue
                    other = origins.get(target, "a file that the build installed")
                    raise _create_collision_error(other, name / relative_path, base / relative_path)
                origins[target] = name / relative_path
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
                target.chmod(0o755 if os.access(file, os.X_OK) else 0o644)


def move_file(source: Path, target: Path) -> None:
    """Move the file or symlink `source` to `target`, which may exist only if it is identical."""
    if os.path.lexists(target) and not _is_identical(source, target):
        common_directory = os.path.commonpath([source, target])
        names = (path.relative_to(common_directory) for path in (source, target))
        raise _create_collision_error(next(names), "another file", next(names))
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def merge_directory(source: Path, target: Path) -> None:
    """Move the files of `source`, if it exists, to the same paths below `target`."""
    for path in sorted(source.rglob("*")):
        if path.is_symlink() or path.is_file():
            move_file(path, target / path.relative_to(source))
    remove_tree(source)


def _get_target(source: Path, name: Path, *, flatten: bool) -> Path:
    start = next((i for i, part in enumerate(name.parts[:-1]) if part in PREFIX_DIRECTORIES), None)
    if start is not None:
        return Path(*name.parts[start:])
    if _LIBRARY_SUFFIX.search(name.name):
        return Path("lib", name.name if flatten else name)
    if _HEADER_SUFFIX.search(name.name):
        return "include" / name
    if source.is_file() and os.access(source, os.X_OK) and not name.suffix:
        return Path("bin", name.name if flatten else name)
    return "share" / name


def _list_files(source: Path) -> Iterator[Path]:
    """Yield paths relative to `source`, which is a directory or is itself the only file."""
    paths = sorted(source.rglob("*", recurse_symlinks=True)) if source.is_dir() else [source]
    return (path.relative_to(source) for path in paths if not path.is_dir())


def _is_identical(first: Path, second: Path) -> bool:
    if first.is_symlink() and second.is_symlink() and not (first.is_file() and second.is_file()):
        return first.readlink() == second.readlink()
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _create_collision_error(first: Path | str, second: Path | str, target: Path) -> ManybuildError:
    return create_diagnosed_error(
        "file-collision",
        f"{first} and {second} differ, and both would be packaged as {target}",
        "Install one of them under another path, or remove it from package.contents or "
        "build.targets.",
    )
