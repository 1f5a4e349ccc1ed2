"""Discover the paths outside the checkout that a build uses, from its commands."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from manybuild.toolchain.external_files import exclude_covered_files, find_paths
from manybuild.toolchain.external_paths import list_declared_paths
from manybuild.workspace import cmake_toolchain_file
lazy from manybuild.workspace.workspace import Workspace

_OUTPUT_OPTIONS = ("-o", "-MF", "-MT", "-MQ")
_NON_INPUT_ARGUMENT = re.compile(r"-D|-o|-f\w+-prefix-map=")
_SEARCH_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
    *("LIBRARY_PATH", "LD_LIBRARY_PATH", "LD_RUN_PATH"),
)
# The files that CMake read, as each of its generators lists them.
_CMAKE_INPUT_LISTS = {
    "build.ninja": re.compile(r": RERUN_CMAKE .*"),
    "CMakeFiles/Makefile.cmake": re.compile(r"set\(CMAKE_MAKEFILE_DEPENDS\n.*?\n  \)", re.DOTALL),
}
_CMAKE_TRACED_READ = re.compile(r"\(\d+\):  (?:include|file(?=\((?:READ|STRINGS) ))(.*)", re.I)
_CMAKE_COMMAND_FILES = ("build.ninja", "CMakeFiles/rules.ninja")


class InputDiscovery:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._scanned_texts: set[str] = set()
        self._paths: set[str] = set()
        self._read_files: set[str] = set()

    def record_call(self, arguments: Sequence[str], cwd: str, env: Mapping[str, str]) -> None:
        """Record the paths in one compile or link."""
        texts = [env.get(variable, "") for variable in _SEARCH_VARIABLES]
        for previous, argument in zip(["", *arguments], arguments, strict=False):
            if argument.startswith("@"):
                texts.append(_read_text(Path(cwd, argument[1:])))
            if previous not in _OUTPUT_OPTIONS and not _NON_INPUT_ARGUMENT.match(argument):
                texts.append(argument)
        self._scan_texts(texts)

    def record_files(self, paths: Iterable[str]) -> None:
        """Record the absolute `paths` that a compiler read."""
        self._read_files.update(list(paths))

    def collect_paths(self) -> set[str]:
        """Return the recorded paths and CMake's inputs. Call it after the build."""
        workspace = self._workspace
        trace = _read_text(workspace.directory / cmake_toolchain_file.TRACE_FILE)
        self._scan_texts(_CMAKE_TRACED_READ.findall(trace))
        for directory in cmake_toolchain_file.list_binary_directories(workspace.directory):
            for name, pattern in _CMAKE_INPUT_LISTS.items():
                self._scan_texts(pattern.findall(_read_text(directory / name)))
            # With a toolchain file, the compilers do not call the compile server.
            if workspace.recipe.uses_toolchain_file:
                self._scan_texts(_read_text(directory / name) for name in _CMAKE_COMMAND_FILES)
        if self._read_files and not workspace.recipe.toolchain.image:
            known_paths = self._paths | list_declared_paths(workspace.recipe)
            files = exclude_covered_files(self._read_files, known_paths)
            self._paths.update(workspace.environments.external_files.get_digests(files))
        # Temporary files have been deleted by now, and the manifest must contain no secret.
        return {p for p in self._paths if os.path.exists(p) and workspace.log.redact(p) == p}

    def _scan_texts(self, texts: Iterable[str]) -> None:
        if self._workspace.recipe.toolchain.image:  # The image id covers every file in the image.
            return
        for text in texts:
            if "/" in text and text not in self._scanned_texts:
                self._scanned_texts.add(text)
                self._paths.update(
                    self._workspace.environments.external_files.get_digests(find_paths(text))
                )


def _read_text(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():  # Reading a pipe would consume the compiler's input.
            return os.fsdecode(path.read_bytes())
    return ""
