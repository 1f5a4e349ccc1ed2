"""Rewrite the RPATHs of binaries so that they are valid on the user's system."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from manybuild.binary import elf
from manybuild.package import relocate
from manybuild.toolchain.installed import Toolchain
from manybuild.util import process


def find_binaries(root: Path) -> dict[Path, elf.DynamicSection]:
    files = (path for path in relocate.list_files(root) if not path.is_symlink())
    return {path: dynamic for path in files if (dynamic := elf.read_dynamic_section(path))}


def is_origin_relative(entry: str) -> bool:
    return entry.startswith(("$ORIGIN", "${ORIGIN}"))


def make_rpaths_relative(
    root: Path,
    binaries: dict[Path, elf.DynamicSection],
    toolchain: Toolchain,
    get_extra_directories: Callable[
        [Path, elf.DynamicSection], Iterable[Path]
    ] = lambda path, dynamic: (),
) -> list[str]:
    """Set $ORIGIN-relative RPATHs on each of `binaries` for its dependencies in `root`.

    Directories from `get_extra_directories` are added too. Returns the absolute RPATH entries,
    which are removed.
    """
    library_directories: dict[str, list[Path]] = {}
    for path in relocate.list_files(root):
        if ".so" in path.name:
            library_directories.setdefault(path.name, []).append(path.parent)
    removed_entries = []
    for path, dynamic in binaries.items():
        rpath_entries = [entry for entry in dynamic.rpaths if is_origin_relative(entry)]
        rpath_directories = [
            Path(os.path.normpath(f"{path.parent}{rpath_entry.partition('ORIGIN')[2].lstrip('}')}"))
            for rpath_entry in rpath_entries
        ]
        unresolved_names = [
            n
            for n in dynamic.needed
            if n in library_directories
            and not any((rpath_directory / n).exists() for rpath_directory in rpath_directories)
        ]
        selected_directories = [
            _select_directory(library_directories[name], path, dynamic) for name in unresolved_names
        ]
        for directory in (*selected_directories, *get_extra_directories(path, dynamic)):
            if directory not in rpath_directories:
                rpath_directories.append(directory)
                rpath_entries.append(
                    f"$ORIGIN/{os.path.relpath(directory, path.parent)}".removesuffix("/.")
                )
        if rpath_entries != dynamic.rpaths:
            set_rpath(path, dynamic, rpath_entries, toolchain)
        removed_entries += [entry for entry in dynamic.rpaths if entry.startswith("/")]
    return removed_entries


def _select_directory(candidates: list[Path], binary: Path, dynamic: elf.DynamicSection) -> Path:
    """Select one of `candidates`, preferring the build's RPATH, then the nearest to `binary`."""

    def get_rank(directory: Path) -> tuple[int, int]:
        # The build's RPATHs refer to the staging directory, so only their suffixes can match.
        suffixes = (Path(*directory.parts[i:]) for i in range(1, len(directory.parts)))
        rpath = [os.path.normpath(entry) for entry in dynamic.rpaths]
        match_count = sum(any(entry.endswith(f"/{s}") for entry in rpath) for s in suffixes)
        return -match_count, len(directory.relative_to(binary.parent, walk_up=True).parts)

    return min(candidates, key=get_rank)


def set_rpath(
    path: Path, dynamic: elf.DynamicSection, entries: list[str], toolchain: Toolchain
) -> None:
    """Set the RPATH of the binary `path` to `entries`, preserving DT_RPATH or DT_RUNPATH."""
    patchelf: list[str | Path] = [toolchain.tools_prefix / "bin/patchelf", path]
    # Setting an RPATH overwrites the old string, whereas removing it would leave the string in the
    # file.
    style_options = ["--force-rpath"] if dynamic.uses_dt_rpath else []
    process.check_output([*patchelf, *style_options, "--set-rpath", ":".join(entries)], env={})
    if not entries:
        process.check_output([*patchelf, "--remove-rpath"], env={})
