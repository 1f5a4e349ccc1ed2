"""Collect the files of a prefix, and make the prefix relocatable."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from manybuild.backends.install_prefix import add_files
from manybuild.errors import create_diagnosed_error
from manybuild.util.files import contains_any

_LICENSE_FILE_NAME = re.compile(r"(LICEN[CS]E|COPYING|NOTICE|COPYRIGHT|EULA)", re.IGNORECASE)


def add_glob_matches(globs: Iterable[str], roots: list[Path], prefix: Path) -> None:
    """Copy the matches of `globs` into `prefix`, each from the first of `roots` with a match."""
    matches = []
    for glob in globs:
        root = next((root for root in roots if any(root.glob(glob))), None)
        if not root:
            raise create_diagnosed_error(
                "contents-missing",
                f"package.contents: {glob} matches no build output and no source file",
                "Specify the glob relative to the wheel's root or to the project directory.",
            )
        for match in sorted(root.glob(glob)):
            for file in list_files(match) if match.is_dir() else [match]:
                matches.append((file, file.relative_to(root)))
    add_files(matches, prefix)


def list_files(directory: Path) -> list[Path]:
    """Return the regular files and symlinks below `directory`, sorted."""
    return sorted(path for path in directory.rglob("*") if path.is_symlink() or path.is_file())


def is_license_file(path: Path) -> bool:
    return bool(_LICENSE_FILE_NAME.match(path.name)) and path.is_file()


def find_license_files(*directories: Path) -> list[Path]:
    """Return the license files of the first of `directories` that has any."""
    for directory in directories:
        if license_files := sorted(filter(is_license_file, directory.glob("*"))):
            return license_files
    return []


def find_text_files_containing(prefix: Path, *substrings: str) -> Iterator[tuple[Path, bytes]]:
    """Yield each text file below `prefix` that contains one of `substrings`, with its content."""
    for path in list_files(prefix):
        if not path.is_symlink():
            with path.open("rb") as file:
                is_text = b"\0" not in file.read(4096)
            is_match = is_text and contains_any(
                path, [os.fsencode(substring) for substring in substrings]
            )
            if is_match and b"\0" not in (content := path.read_bytes()):
                yield path, content


def make_relocatable(prefix: Path, prefix_paths: Iterable[str], cache_directory: Path) -> None:
    """Remove the prefix and toolchain paths from CMake files, pkg-config files and symlinks.

    `prefix_paths` are the paths by which the build referred to `prefix`, longest first.
    """
    prefix_pattern = re.compile("|".join(map(re.escape, prefix_paths)))
    toolchain_pattern = re.escape(str(cache_directory)) + r"/[^\s;\"<>]*"
    for path, content in find_text_files_containing(prefix, *prefix_paths, str(cache_directory)):
        text, relative_prefix = os.fsdecode(content), os.path.relpath(prefix, path.parent)
        if path.suffix == ".cmake":
            text = prefix_pattern.sub(f"${{CMAKE_CURRENT_LIST_DIR}}/{relative_prefix}", text)
            text = re.sub(toolchain_pattern + r"/lib([\w+-]+)\.(?:so[.\d]*|a)\b", r"\1", text)
            text = re.sub(rf";{toolchain_pattern}|{toolchain_pattern};?", "", text)
        elif path.suffix == ".pc":
            text = prefix_pattern.sub(f"${{pcfiledir}}/{relative_prefix}", text)
            text = re.sub(toolchain_pattern + r"/lib([\w+-]+)\.(?:so[.\d]*|a)\b", r"-l\1", text)
            text = re.sub(rf" ?(-[IL]|-isystem ?|-Wl,-rpath[,=]){toolchain_pattern}", "", text)
        elif path.suffix == ".la":  # libtool's files consist of absolute paths, and are optional.
            path.unlink()
            continue
        path.write_bytes(os.fsencode(text))
    for symlink in filter(Path.is_symlink, list_files(prefix)):
        if match := prefix_pattern.match(target := os.readlink(symlink)):
            symlink.unlink()
            symlink.symlink_to(os.path.relpath(f"{prefix}{target[match.end() :]}", symlink.parent))
