"""Make the binaries in a wheel's `.data` directory loadable from their install locations.

RPATH entries are first computed between the directories of the unpacked wheel. Each
subdirectory of `.data` has a separate install location, so entries between them are translated.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from manybuild.backends import install_prefix
from manybuild.binary import elf, manylinux
from manybuild.package import dependencies, relocate, rpath, soname_aliases
from manybuild.package.provenance import BundledFile
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.toolchain.installed import Toolchain

_LAUNCHER_TEMPLATE = """\
#!python
import os
import signal
import sys
import sysconfig

# Python ignores these signals, and the executable would inherit that.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
os.execv(os.path.join(sysconfig.get_path("platlib"), {path!r}), sys.argv)
"""
# The directories of a virtual environment, by the wheel's scheme. "" is the wheel's root.
_INSTALL_DIRECTORIES = {
    "": "lib/python{python}/site-packages",
    "scripts": "bin",
    "data": "",
    "headers": "include/site/python{python}/{name}",
}


def relocate_data_binaries(wheel: UnpackedWheel) -> None:
    """Move the binaries in `.data` to the root of `wheel`, unless they depend on their location."""
    data_directory = wheel.data_directory
    if any(rpath.find_binaries(data_directory / name) for name in ("purelib", "platlib")):
        # auditwheel rejects binaries in purelib, and both are installed in site-packages.
        for name in ("purelib", "platlib"):
            install_prefix.merge_directory(data_directory / name, wheel.directory)
        wheel.set_root_to_platlib()
    scripts = rpath.find_binaries(data_directory / "scripts")
    # An executable can locate these files relative to its own path, so it must remain in bin.
    if relocate.list_files(data_directory / "data") or any(
        map(soname_aliases.is_shared_library, scripts)
    ):
        return
    for path, dynamic in scripts.items():
        has_site_packages_rpath = any("site-packages" in entry for entry in dynamic.rpaths)
        if not has_site_packages_rpath and not all(
            map(manylinux.is_system_library, dynamic.needed)
        ):
            _replace_with_launcher(path, wheel)


def _replace_with_launcher(script: Path, wheel: UnpackedWheel) -> None:
    """Move `script` to the wheel's root, and replace it with a Python launcher.

    Only Python can locate site-packages for every version and installation scheme.
    """
    relative_path = Path(f"{wheel.file_name_prefix}.scripts")
    relative_path /= script.relative_to(wheel.data_directory / "scripts")
    install_prefix.move_file(script, wheel.directory / relative_path)
    script.write_text(_LAUNCHER_TEMPLATE.format(path=str(relative_path)))
    for path in (script, wheel.directory / relative_path):
        path.chmod(0o755)


def translate_rpaths(
    wheel: UnpackedWheel,
    original_rpaths: dict[Path, list[str]],
    bundled_files: list[BundledFile],
    toolchain: Toolchain,
) -> list[BundledFile]:
    """Rewrite the RPATH entries that packaging added, and return the bundled libraries' new paths.

    `original_rpaths` maps each binary's path in the wheel to the build's entries. These already
    match the installed layout, and are restored: auditwheel removes entries outside the wheel.
    """
    binaries = {
        path: dynamic
        for path in original_rpaths
        if (dynamic := elf.read_dynamic_section(wheel.directory / path))
    }
    for path, dynamic in binaries.items():
        original_entries = [
            entry for entry in original_rpaths[path] if rpath.is_origin_relative(entry)
        ]
        added_entries = [entry for entry in dynamic.rpaths if entry not in original_entries]
        translated_entries = []
        for directory in dependencies.expand_rpath(path, added_entries):
            if directory == _get_library_directory("", wheel):
                directory = _get_library_directory(_get_scheme(path, wheel), wheel)
            translated_entries += _list_installed_entries(path.parent, directory, wheel)
        entries = list(dict.fromkeys([*original_entries, *translated_entries]))
        if entries != dynamic.rpaths:
            rpath.set_rpath(wheel.directory / path, dynamic, entries, toolchain)
    if bundled_files and any(_get_scheme(path, wheel) for path in binaries):
        return _distribute_libraries(wheel, binaries, bundled_files)
    return bundled_files


def _get_scheme(path: Path, wheel: UnpackedWheel) -> str:
    """Return the installation scheme of `path`, which is relative to the wheel's root."""
    is_data = len(path.parts) > 1 and path.parts[0] == wheel.data_directory.name
    return path.parts[1] if is_data and path.parts[1] in _INSTALL_DIRECTORIES else ""


def _get_library_directory(scheme: str, wheel: UnpackedWheel) -> Path:
    """Return a directory for bundled libraries at a fixed relative path from `scheme`'s files."""
    name = f"{wheel.file_name_prefix}.libs"
    if not scheme:
        return Path(name)
    return Path(wheel.data_directory.name, "headers" if scheme == "headers" else "data/lib", name)


def _list_installed_entries(origin: Path, directory: Path, wheel: UnpackedWheel) -> list[str]:
    """Return an RPATH entry from `origin` to `directory` for each Python of the wheel."""

    def get_installed_path(path: Path, python: str) -> str:
        scheme = _get_scheme(path, wheel)
        base = _INSTALL_DIRECTORIES[scheme].format(python=python, name=wheel.name)
        return os.path.join("/prefix", base, *path.parts[2 if scheme else 0 :])

    is_same_scheme = _get_scheme(origin, wheel) == _get_scheme(directory, wheel)
    relative_paths = (
        os.path.relpath(get_installed_path(directory, python), get_installed_path(origin, python))
        for python in (["3"] if is_same_scheme else wheel.list_python_versions())
    )
    return [f"$ORIGIN/{path}".removesuffix("/.") for path in relative_paths]


def _distribute_libraries(
    wheel: UnpackedWheel, binaries: dict[Path, elf.DynamicSection], bundled_files: list[BundledFile]
) -> list[BundledFile]:
    """Copy each bundled library into the directories of only those schemes that depend on it."""
    source_directory = wheel.directory / _get_library_directory("", wheel)
    libraries = {library.file.name: library for library in bundled_files}
    symlinks = soname_aliases.list_symlinks(source_directory)  # Names passed to dlopen.
    required_names = {source_directory: {target.name for target in symlinks.values()}}
    for path, dynamic in binaries.items():
        directory = wheel.directory / _get_library_directory(_get_scheme(path, wheel), wheel)
        names = required_names.setdefault(directory, set())
        names.update(dynamic.needed)
        if symlinks and dependencies.calls_dlopen(wheel.directory / path):
            names.update(target.name for target in symlinks.values())
    copies = []
    for directory, names in reversed(required_names.items()):  # `source_directory` is last.
        closure = _get_closure(names, source_directory, libraries)
        copies += [
            BundledFile((directory / name).relative_to(wheel.directory), libraries[name].source)
            for name in closure
        ]
        if directory == source_directory:
            for name in libraries.keys() - closure:
                (directory / name).unlink()
            continue
        links = [link.name for link, target in symlinks.items() if target.name in closure]
        for name in [*closure, *links]:
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(source_directory / name, directory / name, follow_symlinks=False)
    return sorted(copies, key=lambda library: library.file)


def _get_closure(
    names: Iterable[str], directory: Path, available_names: Iterable[str]
) -> list[str]:
    """Return the `available_names` that are in `names` or are their transitive dependencies."""
    remaining_names = set(available_names)
    closure, pending_names = [], list(names)
    for name in pending_names:
        if name in remaining_names and (dynamic := elf.read_dynamic_section(directory / name)):
            remaining_names.remove(name)
            closure.append(name)
            pending_names += dynamic.needed
    return closure
