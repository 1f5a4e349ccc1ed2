"""Distinguish manybuild's output in a checkout from the project's sources."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

LOCAL_DIRECTORY = "local"  # The subdirectory for `build --local`, if a release build exists.
MANIFEST_SUFFIX = ".manifest.json"
MATRIX_TABLE_PATH = "logs/_matrix.json"  # In every output directory of a release build.
SCAN_CACHE_FILENAME = ".manybuild-memo.json"  # In every directory that `index` or `publish` wrote.

_GENERATED_FILE = re.compile(
    r"logs/[^/]+\.(log|json)|[^/]+\.(whl|conda|tar\.gz)(\.manifest\.json|\.entry\.json|\.metadata)?"
    r"|([^/]+/)?simple/.+|conda/.+|archives/index\.html|" + re.escape(SCAN_CACHE_FILENAME)
)


class _MatrixTable(Struct):
    project: str


class OutputFilter:
    """A finder of the output directories under `root`. All names are relative to `root`.

    The output directories are `directories`, and any other that contains a static package index or
    a build of `project_name`, such as a downloaded CI shard. `project_name` is None if the project
    declares no name.
    """

    def __init__(
        self, root: Path, subdirectory: Path, directories: Iterable[Path], project_name: str | None
    ) -> None:
        self._root, self._subdirectory, self._project_name = root, subdirectory, project_name
        self.directories = [path.resolve() for path in directories]
        self._enclosing_outputs: dict[str, str | None] = {"": None}
        for path in self.directories:
            if path != root and path.is_relative_to(root):
                self._enclosing_outputs[str(path.relative_to(root))] = str(path.relative_to(root))

    def find_output_directory(self, directory: str) -> str | None:
        """Return the output directory that is or contains `directory`, or None."""
        if directory not in self._enclosing_outputs:
            output_directory = self.find_output_directory(os.path.dirname(directory))
            if not output_directory and self._has_output_marker(directory):
                output_directory = directory
            self._enclosing_outputs[directory] = output_directory
        return self._enclosing_outputs[directory]

    def find_committed_outputs(self, tracked_files: Iterable[str]) -> set[str]:
        """Return the `tracked_files` that manybuild generated. All others are sources.

        File names alone are not sufficient, so a manifest or marker file must be tracked with them.
        """
        names_by_directory: dict[str, list[str]] = {}
        for name in tracked_files:
            if directory := self.find_output_directory(name.rpartition("/")[0]):
                names_by_directory.setdefault(directory, []).append(name[len(directory) + 1 :])
        return {
            f"{directory}/{name}"
            for directory, names in names_by_directory.items()
            if any(
                name.endswith((MANIFEST_SUFFIX, MATRIX_TABLE_PATH, SCAN_CACHE_FILENAME))
                for name in names
            )
            for name in names
            if _GENERATED_FILE.fullmatch(name.removeprefix(f"{LOCAL_DIRECTORY}/"))
        }

    def _has_output_marker(self, directory: str) -> bool:
        path = os.path.join(self._root, directory)
        is_output = os.path.exists(f"{path}/{SCAN_CACHE_FILENAME}")
        with (
            suppress(OSError, msgspec.DecodeError),
            open(f"{path}/{MATRIX_TABLE_PATH}", "rb") as file,
        ):
            table = msgspec.json.decode(file.read(), type=_MatrixTable)
            is_output = self._project_name in (None, table.project)
        return is_output and not self._subdirectory.is_relative_to(directory)
