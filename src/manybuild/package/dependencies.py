"""Find the libraries from outside the project that an artifact depends on or contains."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

lazy from auditwheel.lddtree import load_ld_paths  # type: ignore[import-untyped]
lazy from auditwheel.libc import Libc  # type: ignore[import-untyped]

from manybuild.binary import elf, manylinux
from manybuild.errors import create_diagnosed_error
from manybuild.package import policy, relocate, rpath, soname_aliases
from manybuild.package.provenance import BundledFile
from manybuild.toolchain.installed import Toolchain
from manybuild.workspace.workspace import Workspace

_CODE_SAMPLE_BYTES = 1 << 20


def expand_rpath(binary: Path, entries: Iterable[str]) -> list[Path]:
    """Return the RPATH `entries` of `binary` as directories, with $ORIGIN expanded."""
    origin = re.compile(r"^\$(ORIGIN|\{ORIGIN\})")
    paths = (origin.sub(lambda _: str(binary.parent), entry) for entry in entries)
    return [Path(os.path.normpath(path)) for path in paths]


def list_system_directories(toolchain: Toolchain) -> list[Path]:
    """Return the host's library directories, which only a build without a sysroot can use."""
    return [] if toolchain.sysroot else list(map(Path, load_ld_paths(Libc.GLIBC)["conf"]))


def find_needed_libraries(
    root: Path, directories: list[Path], excluded_patterns: list[str], arch: str
) -> dict[str, Path]:
    """Resolve the transitive DT_NEEDED entries that `root` itself and manylinux do not provide."""
    visited_names = {path.name for path in relocate.list_files(root)}
    binaries = rpath.find_binaries(root).values()
    pending = [(name, directories) for dynamic in binaries for name in dynamic.needed]
    libraries = {}
    for name, search_directories in pending:
        if (
            name in visited_names
            or _matches_any_pattern(name, excluded_patterns)
            or manylinux.is_system_library(name)
        ):
            continue
        visited_names.add(name)
        paths = (directory / name for directory in search_directories)
        path = next((path for path in paths if _is_library_for_arch(path, arch)), None)
        if path and (dynamic := elf.read_dynamic_section(path)):
            libraries[name] = path.resolve()
            rpath_directories = expand_rpath(path, dynamic.rpaths)
            pending += [
                (needed_name, [*rpath_directories, *directories]) for needed_name in dynamic.needed
            ]
    return libraries


def find_requested_libraries(
    root: Path, link_directories: Iterable[Path], excluded_patterns: list[str], workspace: Workspace
) -> dict[str, Path]:
    """Return the matches of `package.bundle` that are not in `root`, by their dlopen name."""
    recipe, toolchain = workspace.recipe, workspace.toolchain
    libraries: dict[str, Path] = {}
    for pattern in policy.list_requested_patterns(recipe):
        directories = [
            *link_directories,
            *toolchain.list_library_directories(),
            *list_system_directories(toolchain),
        ]
        matches = [
            path
            for directory in directories
            for path in sorted(directory.glob("*"))
            if fnmatchcase(path.name, pattern) and _is_library_for_arch(path, recipe.arch)
        ]
        project_names = {path.name for path in relocate.list_files(root)}
        if not matches and not any(
            fnmatchcase(n, pattern) for n in (*project_names, *excluded_patterns)
        ):
            raise create_diagnosed_error(
                "bundle-unmatched",
                f'package.bundle: "{pattern}" matches no shared library of the toolchain',
                "Add the library's package to toolchain.packages, and specify its file name, "
                'such as "libyaml-0.so.2". If only some variants have it, set package.bundle in a '
                "rule.",
            )
        for path in matches:
            dynamic = elf.read_dynamic_section(path)
            names = {path.name, (dynamic and dynamic.soname) or path.name}
            if any(
                _matches_any_pattern(name, excluded_patterns) or manylinux.is_system_library(name)
                for name in names
            ):
                workspace.log.write_line(f"manybuild: not bundling {path.name}: users provide it")
            elif path.name not in project_names:
                libraries.setdefault(path.name, path.resolve())
    return libraries


def calls_dlopen(path: Path) -> bool:
    symbols = elf.read_property(path, elf.ElfFile.read_symbols)
    return bool(symbols and {"dlopen", "dlmopen"} & symbols.imported.keys())


def find_copied_libraries(root: Path, toolchain: Toolchain) -> list[BundledFile]:
    """Return the libraries in `root` that the build copied from the toolchain."""
    directories, copies = toolchain.list_library_directories(), []
    for path in relocate.list_files(root):
        if path.is_symlink() or ".so" not in path.name:
            continue
        for source in filter(
            soname_aliases.is_shared_library, (d / path.name for d in directories)
        ):
            if (sample := _read_code_sample(source)) and sample == _read_code_sample(path):
                copies.append(BundledFile(path.relative_to(root), source.resolve()))
                break
    return copies


def _read_code_sample(path: Path) -> list[tuple[int, bytes]] | None:
    """Return the size and first bytes of .text, which neither strip nor patchelf changes."""

    def read_sample(file: elf.ElfFile) -> list[tuple[int, bytes]]:
        return [
            (text.size, text.read_up_to(0, _CODE_SAMPLE_BYTES))
            for _, text in file.find_sections(".text")
        ]

    return elf.read_property(path, read_sample)


def _is_library_for_arch(path: Path, arch: str) -> bool:
    return path.is_file() and (elf.ET_DYN, arch) == elf.read_property(
        path, lambda file: (file.type, file.arch)
    )


def _matches_any_pattern(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
