"""Record a compiler's path lookups, and check whether another call gets the same results.

A compiler's output is a function of its arguments, its environment and the results of its lookups,
including those that failed. The include path may differ between two calls as long as the
directories that contain any of the names looked up are the same, in the same order.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from msgspec import Struct, field

from manybuild.compile import tracer
from manybuild.compile.cache.file_hashes import FileHashCache, get_mode
from manybuild.compile.cache.prefix_map import PrefixMap
from manybuild.compile.errors import UncacheableError
from manybuild.compile.trace import Trace
from manybuild.compile.tracer import FileVersion
from manybuild.util.files import hash_value

_DIRECTORY_STATE = "directory"
_REDUNDANT_COMPONENTS = re.compile(r"(?<=/)(?:\.?/)+")


class PathLookups(Struct, frozen=True, array_like=True):
    """The results of a compiler's path lookups. Paths are encoded by `PrefixMap.encode_path`."""

    # Each path with its access kinds and its state.
    existing_paths: list[tuple[str, int, str]] = field(name="found")
    missing_names: dict[str, list[str]] = field(name="missing")  # File names, by directory.
    include_names: dict[str, list[str]]  # The names looked up, by lowercase first path component.
    include_path_digest: str  # Covers the include directories that contain any of `include_names`.
    duplicates: list[tuple[int, int]]


class LookupContext:
    """The working directory and include path of one call."""

    def __init__(
        self,
        cwd: str,
        include_directories: Sequence[tuple[str, str]],
        prefix_map: PrefixMap,
        file_hashes: FileHashCache,
    ) -> None:
        """`include_directories` has each directory with its option, as in ("-I", "src")."""
        self._cwd, self._include_directories = cwd, include_directories
        self._prefix_map, self._file_hashes = prefix_map, file_hashes

    def record_lookups(self, trace: Trace, baseline: Trace) -> PathLookups:
        """Return the lookups in `trace`. `baseline` is the same call's preprocessor trace."""
        encode_path = self._prefix_map.encode_path
        existing_paths, versions = [], []
        missing_names: dict[str, list[str]] = {}
        for path, access in trace.items():
            if access.version:
                state = self._get_state(path, access.kinds, access.version)
                existing_paths.append((encode_path(path), access.kinds, state))
                versions.append(access.version)
            else:
                directory, separator, name = path.rstrip("/").rpartition("/")
                missing_names.setdefault(directory + separator, []).append(name)
        include_names = self._derive_include_names(trace, baseline)
        return PathLookups(
            existing_paths,
            {encode_path(directory): names for directory, names in missing_names.items()},
            include_names,
            self._hash_include_path(include_names),
            _group_duplicates(existing_paths, versions),
        )

    def has_same_results(self, lookups: PathLookups) -> bool:
        """Return whether each of `lookups` would have the same result in this call."""
        try:
            return (
                self._hash_include_path(lookups.include_names) == lookups.include_path_digest
                and self._are_files_unchanged(lookups)
                and all(self._are_files_missing(*entry) for entry in lookups.missing_names.items())
            )
        except UncacheableError:
            return False

    def _are_files_unchanged(self, lookups: PathLookups) -> bool:
        versions = []
        for encoded_path, kinds, state in lookups.existing_paths:
            path = self._prefix_map.decode_path(encoded_path)
            versions.append(version := tracer.get_file_version(self.make_absolute(path)))
            # Lookups inside a deleted directory have separate entries.
            if (self._get_state(path, kinds, version) if version else _DIRECTORY_STATE) != state:
                return False
        return _group_duplicates(lookups.existing_paths, versions) == lookups.duplicates

    def _are_files_missing(self, encoded_directory: str, names: list[str]) -> bool:
        directory = self.make_absolute(self._prefix_map.decode_path(encoded_directory))
        entries = _list_directory(directory)
        candidates = (name for name in names if name.casefold() in entries)
        return not any(os.path.exists(directory + name) for name in candidates)

    def make_absolute(self, path: str) -> str:
        return path if path.startswith("/") else f"{self._cwd}/{path}"

    def _get_state(self, path: str, kinds: int, version: FileVersion) -> str:
        absolute_path = self.make_absolute(path)
        if stat.S_ISDIR(get_mode(version)):
            if kinds & tracer.LIST:
                return hash_value(ascii(sorted(_list_directory(absolute_path))))
            return _DIRECTORY_STATE
        if not kinds & tracer.READ:
            return "file"
        # Objects name the files under the working directory relative to it.
        location = path.removeprefix(self._cwd) if path.startswith(self._cwd) else ""
        return f"{location!a} {self._file_hashes.get_hash(absolute_path, version).digest}"

    def _derive_include_names(self, trace: Trace, baseline: Trace) -> dict[str, list[str]]:
        """Return each path of `trace` relative to every directory that may have been searched.

        gcc and clang stat their built-in include directories first, so those are in the traces.
        """
        paths = [*(path for _, path in self._include_directories), self._cwd]
        for accesses in (trace, baseline):
            paths += (
                traced_path
                for traced_path, traced_access in accesses.items()
                if traced_access.is_directory
            )
        roots = {_normalize_path(self.make_absolute(path) + "/") for path in paths}
        subdirectories: dict[str, list[str]] = {}
        names: set[str] = set()
        for path, access in trace.items():
            directory, separator, name = path.rpartition("/")
            if name in ("", ".", "..") or (access.is_directory and access.kinds == tracer.STAT):
                continue  # This is not a header lookup.
            if (directory := directory + separator) not in subdirectories:
                subdirectories[directory] = [*self._strip_roots(directory, roots)]
            names.update(subdirectory + name for subdirectory in subdirectories[directory])
        names_by_component: dict[str, list[str]] = {}
        for name in sorted(names):
            names_by_component.setdefault(name.partition("/")[0].casefold(), []).append(name)
        return names_by_component

    def _strip_roots(self, directory: str, roots: set[str]) -> Iterator[str]:
        directory = _normalize_path(self.make_absolute(directory))
        for separator in re.finditer("/", directory):
            if directory[: separator.end()] in roots:
                yield directory[separator.end() :]

    def _hash_include_path(self, include_names: Mapping[str, list[str]]) -> str:
        """Hash the include directories that contain any of `include_names`, with those names."""
        encode_path, relevant_entries = self._prefix_map.encode_path, []
        list_directory = cache(_list_directory)  # One listing costs less than a stat of each name.

        def is_listed(path: str) -> bool:
            parent, _, name = path.rpartition("/")
            return name.casefold() in list_directory(parent)

        for option, path in self._include_directories:
            directory = self.make_absolute(path)
            if os.path.isfile(directory):
                raise UncacheableError(f"the include directory {path} is a file")
            components = sorted(list_directory(directory) & include_names.keys())
            candidates = (name for component in components for name in include_names[component])
            if present_names := [name for name in candidates if is_listed(f"{directory}/{name}")]:
                # Compilers drop a directory that is the same as an earlier or a built-in one.
                target = encode_path(os.path.realpath(directory))
                relevant_entries.append((option, encode_path(path), target, present_names))
        return hash_value(ascii(relevant_entries))


def _normalize_path(path: str) -> str:
    """Remove "." components and repeated slashes. With symlinks, ".." cannot be removed."""
    return _REDUNDANT_COMPONENTS.sub("", path)


def _list_directory(directory: str) -> set[str]:
    """Return the entries in lower case, since the file system may ignore case."""
    try:
        return {".", "..", *map(str.casefold, os.listdir(directory))}
    except FileNotFoundError, NotADirectoryError:
        return set()
    except OSError as error:
        raise UncacheableError(f"cannot list {directory}: {error.strerror}") from None


def _group_duplicates(
    existing_paths: Iterable[tuple[str, int, str]], versions: Iterable[FileVersion | None]
) -> list[tuple[int, int]]:
    """For each file that duplicates an earlier one's content, return two indexes.

    They identify the first file with the same inode, and the first with the same content and mtime.
    For `#pragma once`, clang identifies a file by the former and gcc by the latter.
    """
    groups = []
    first_indexes: dict[object, int] = {}
    for index, ((_, kinds, state), version) in enumerate(
        zip(existing_paths, versions, strict=True)
    ):
        if version and kinds & tracer.READ and state != _DIRECTORY_STATE:
            content = state.rpartition(" ")[2]
            inode_index = first_indexes.setdefault(version[:2], index)
            mtime_index = first_indexes.setdefault((content, version[4] // 10**9), index)
            if first_indexes.setdefault(content, index) != index:
                groups.append((inode_index, mtime_index))
    return groups
