"""Remove every path of the builder's cache from the files that are about to be packed.

A path is relocated where the format allows. One that only describes the build, such as a compiler
flag in a version banner, is anonymised. One that code would open at run time fails the variant.
That includes the install prefix, which is already anonymous but does not exist at run time either.
"""

import os
import re
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from manybuild.binary import ar, elf, fatbin
from manybuild.binary.binary_info import strip_auditwheel_hash
from manybuild.errors import create_diagnosed_error, format_truncated_list
from manybuild.package import path_fragments, relocate, shell_scripts
from manybuild.util.files import contains_any
from manybuild.workspace.build_output import INSTALL_PREFIX
from manybuild.workspace.workspace import Workspace

_ANONYMOUS_ROOT = "/manybuild"  # As in the compilers' -ffile-prefix-map.
_PATH_TAIL = r"[\w./+@~-]*"
# Only the entries that manybuild creates: with the cache at /cache, a project's
# "~/.local/cache/downloads/model.bin" also contains the cache's path.
_CACHE_ENTRY = (
    r"(?:toolchains|sources)(?=/[\w.-]+-[0-9a-f]{10})|work/[\w.-]+-[0-9a-f]{10}(?:-cluster)?"
    r"|(?:downloads|objects)(?=/(?:conda|uv|bazel|cython)(?![\w.-]))"
)
# The text before a path that is a standalone value, rather than part of a flag or a message.
_TEXT_DELIMITERS = re.compile(r"""(?:["']|^\s*[\w.-]+\s*=\s*|^)\Z""")
# Assertions, tracebacks and build summaries contain these paths, but no code opens them.
_SOURCE_PATH = re.compile(
    r".*(/include(/.*)?|\.(c|cc|cpp|cxx|c\+\+|cu|cuh|h|hh|hpp|hxx|inc|inl|ipp|tcc|s|asm|o|a|y|l"
    r"|f|f77|f90|f95|rs|go|zig|py|pyc|pyx|pxd|pxi|proto|cmake|in|am|map|cfg)"
    r"|/(CMakeLists\.txt|Makefile|meson\.build|specs|BUILD))",
    re.IGNORECASE,
)
_DOCUMENTATION_PATH = re.compile(r"(?:^|/)(?:share/(?:doc|info)|man/man\w+)/")
# No checksum covers the strings in these formats.
_PATCHABLE_MAGIC_NUMBERS = (elf.MAGIC, fatbin.MAGIC, ar.MAGIC, ar.THIN_MAGIC)


class _Relocator:
    def __init__(self, root: Path, workspace: Workspace, *, expands_prefix: bool) -> None:
        self._root, self._workspace, self._expands_prefix = root, workspace, expands_prefix
        cache_root = re.escape(str(workspace.environments.cache.root))
        self._prefix = str(workspace.prefix)
        self._install_prefixes = re.compile(f"{re.escape(self._prefix)}|{INSTALL_PREFIX}")
        self._pattern = re.compile(
            rf"(?P<head>{re.escape(str(workspace.directory))}(?![\w.-])"
            rf"|{cache_root}/(?:{_CACHE_ENTRY})(?![\w-])|{INSTALL_PREFIX}(?![\w-]))"
            rf"(?P<tail>{_PATH_TAIL})"
        )
        self.runtime_paths: dict[str, str] = {}  # The first build path that each file would open.
        self._checked_paths: set[tuple[str, str]] = set()

    def relocate_file(self, path: Path) -> None:
        name = str(path.relative_to(self._root))
        if path.is_symlink():
            if match := self._pattern.match(os.readlink(path)):
                self._report_path(name, match[0])
            return
        if not _has_build_path(path, self._workspace.environments.cache.root):
            return
        original = path.read_bytes().decode("latin-1")
        if "\0" in original:
            content = self._relocate_binary(name, original)
        else:
            content = self._relocate_text(name, original)
        if content != original:
            mode = path.stat().st_mode
            path.unlink()  # It may be read-only, or a hard link.
            path.write_bytes(content.encode("latin-1"))
            path.chmod(mode)
            self._workspace.log.write_line(f"manybuild: replaced the build's paths in {name}")

    def _relocate_text(self, name: str, text: str) -> str:
        text = self._relocate_shebang(name, text)
        is_script = shell_scripts.is_shell_script(text)
        if is_script and not self._expands_prefix and (relative_prefix := self._find_prefix(name)):
            text = shell_scripts.relocate_prefix(text, self._install_prefixes, relative_prefix)
        is_source = bool(_SOURCE_PATH.fullmatch(name)) and not name.endswith((".py", ".cfg"))
        is_exempt = is_source or bool(_DOCUMENTATION_PATH.search(name))

        def replace_path(match: re.Match[str]) -> str:
            path = self._get_staged_path(match[0])
            if executable := self._get_system_executable(path):
                return os.path.basename(executable)
            if self._expands_prefix and path.startswith(self._prefix):
                return self._anonymize_path(match)
            line_start = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
            is_value = _TEXT_DELIMITERS.search(line_start) or (is_script and line_start[-1] == " ")
            if is_value and not is_exempt:
                self._check_path(name, path, text, is_binary=False)
            return self._anonymize_path(match)

        return self._pattern.sub(replace_path, text)

    def _find_prefix(self, name: str) -> str | None:
        """Return the relative path from the file `name` to the prefix that it was installed in."""
        parts = name.split("/")
        for start in range(len(parts)):  # In a wheel, the prefix is a package directory.
            if self._workspace.prefix.joinpath(*parts[start:]).is_file():
                return "/".join([".."] * (len(parts) - start - 1)) or "."
        return None

    def _relocate_shebang(self, name: str, text: str) -> str:
        shebang = re.match(rf"#! ?({self._pattern.pattern})(?P<args>.*)", text)
        if not shebang:
            return text
        if not (executable := self._get_system_executable(shebang[1])):
            executable = self._get_staged_path(shebang[1])
            if not executable.startswith(f"{self._prefix}/bin/") or self._expands_prefix:
                return text
        command = os.path.basename(executable)
        if command.startswith("python") and re.match(r"[^/]+\.data/scripts/", name):
            interpreter = "python"  # An installer replaces this with the environment's Python.
        elif shebang["args"].strip():
            interpreter = f"/usr/bin/env -S {command}"
        else:
            interpreter = f"/usr/bin/env {command}"
        if command in ("sh", "bash"):
            interpreter = f"/bin/{command}"
        return f"#!{interpreter}{text[shebang.end(1) :]}"

    def _relocate_binary(self, name: str, content: str) -> str:
        """Replace the build paths in `content`, padding each to its original length with slashes.

        A replacement preserves the last component, because a linker stores a string literal such
        as "on" as the suffix of a longer one such as "/bin/python".
        """
        is_patchable = content[:8].encode("latin-1").startswith(_PATCHABLE_MAGIC_NUMBERS)
        is_patchable = is_patchable or name.endswith(".pyc")
        # A bundled library contains the build paths of its package, as it would in any
        # distribution.
        is_bundled = strip_auditwheel_hash(name) != name
        has_debug_info = ".debug_str\0" in content
        if not is_bundled and path_fragments.has_inlined_string(content, INSTALL_PREFIX):
            self._report_path(name, self._prefix)

        def replace_path(match: re.Match[str]) -> str:
            path = self._get_staged_path(match[0])
            is_anonymous = match["head"] == INSTALL_PREFIX
            if not is_patchable and not is_anonymous:
                self._report_path(name, path)
                return path
            if self._get_system_executable(path):
                replacement = f"/usr/bin/{os.path.basename(path)}"
            else:
                replacement = self._anonymize_path(match)
                if not match["tail"]:
                    replacement += f"/{os.path.basename(path)}"
                # Debug information records the directory of each compile.
                is_exempt = is_bundled or (has_debug_info and self._is_build_directory(path))
                is_value = not _is_inside_string(content, match.start()) or (
                    path.startswith(self._prefix) and os.path.isfile(path)
                )
                if is_value and not is_exempt:
                    for spelling in path_fragments.list_spellings(match, path):
                        self._check_path(name, spelling, content, is_binary=True)
            if is_anonymous:
                return match[0]
            directory, _, basename = replacement[1:].partition("/")
            return f"/{directory}".ljust(len(path) - len(basename), "/") + basename

        return self._pattern.sub(replace_path, content)

    def _get_staged_path(self, path: str) -> str:
        """Map a `path` below the install prefix to the staging directory."""
        if path.startswith(INSTALL_PREFIX):
            return self._prefix + path.removeprefix(INSTALL_PREFIX)
        return path

    def _check_path(self, name: str, path: str, content: str, *, is_binary: bool) -> None:
        """Report `path` if the file `name` can open it, alone or with a suffix from `content`."""
        if name in self.runtime_paths or (name, path) in self._checked_paths:
            return
        self._checked_paths.add((name, path))
        candidates = [Path(path)]
        if self._workspace.directory in Path(path).parents:
            candidates += path_fragments.list_completions(path, content)
        for candidate in candidates:
            if self._is_runtime_data(candidate, is_binary=is_binary):
                self._report_path(name, str(candidate))
                return

    def _anonymize_path(self, match: re.Match[str]) -> str:
        if (path := self._get_staged_path(match[0])).startswith(self._prefix):
            return INSTALL_PREFIX + path.removeprefix(self._prefix)
        return _ANONYMOUS_ROOT + match["tail"]

    def _get_system_executable(self, path: str) -> str | None:
        """Return the system path of `path` if it is a build tool, or else None."""
        directory, name = os.path.split(path)
        if directory not in self._tool_directories or not os.path.isfile(path):
            return None
        return f"/usr/bin/{'python3' if name.startswith('python') else name}"

    @cached_property
    def _tool_directories(self) -> set[str]:
        workspace = self._workspace
        directories = [
            workspace.bin_directory,
            workspace.cuda_home / "bin",
            workspace.rocm_home / "bin",
        ]
        directories.append(workspace.toolchain.host_tools_directory)
        for parent in (workspace.environments.cache.toolchains_directory, workspace.private_root):
            directories += parent.glob("*/bin")
        return set(map(str, directories))

    def _is_build_directory(self, path: str) -> bool:
        return os.path.isdir(path) and not path.startswith(self._prefix)

    def _report_path(self, name: str, path: str) -> None:
        exemptions = self._workspace.recipe.verify
        globs = exemptions.build_paths + exemptions.vendored
        if not any(fnmatchcase(n, glob) for n in (name, os.path.basename(name)) for glob in globs):
            self.runtime_paths.setdefault(name, path)

    def _is_runtime_data(self, path: Path, *, is_binary: bool = False) -> bool:
        """Return whether `path` exists only during the build, and code may open it at run time."""
        workspace = self._workspace
        if path.is_relative_to(workspace.prefix):
            # Without its message catalogues, gettext returns the untranslated text.
            return os.path.exists(path) and path.name != "locale" and "include" not in path.parts
        if _SOURCE_PATH.fullmatch(str(path)):
            return False
        if os.path.isfile(path):
            return True
        if not path.is_relative_to(workspace.directory):
            return False  # A directory of the toolchain, as a build summary lists them.
        # A backend's temporary install prefix has been deleted by now.
        if not os.path.exists(path):
            return any(str(path).endswith(f"/{name}") for name in self._shipped_files)
        names = [entry.name for entry in path.iterdir() if entry.is_file()] if path.is_dir() else []
        if not names or any(_SOURCE_PATH.fullmatch(f"/{name}") for name in names):
            return False  # A source or build directory, rather than one of data files.
        # A Python package often redirects its library to the packaged copy of such a directory.
        is_shipped = not set(names).isdisjoint(map(os.path.basename, self._shipped_files))
        return not (is_binary and is_shipped and workspace.recipe.python)

    @cached_property
    def _shipped_files(self) -> list[str]:
        return [str(path.relative_to(self._root)) for path in relocate.list_files(self._root)]


def _has_build_path(path: Path, cache_root: Path) -> bool:
    needles = (bytes(cache_root), INSTALL_PREFIX[: path_fragments.IMMEDIATE_BYTES].encode())
    return contains_any(path, needles)


def _is_inside_string(content: str, index: int) -> bool:
    """Return whether offset `index` of `content` is inside a compiler flag or a message."""
    return bool(
        re.search(r"(?:[ -~]{3}[ \t\n=:,;\"'(\[]|-[IL])\Z", content[max(index - 4, 0) : index])
    )


def remove_build_paths(root: Path, workspace: Workspace, *, expands_prefix: bool = False) -> None:
    """Remove the build paths from the files below `root`. Call this after all other rewrites.

    With `expands_prefix`, the installer substitutes the real prefix in text files, as conda does.
    """
    relocator = _Relocator(root, workspace, expands_prefix=expands_prefix)
    for path in relocate.list_files(root):
        relocator.relocate_file(path)
    if paths := relocator.runtime_paths:
        for name, runtime_path in paths.items():
            workspace.log.write_line(f"manybuild: {name} refers to {runtime_path}")
        raise create_diagnosed_error(
            "build-path-left",
            f"{format_truncated_list(paths)} refers to {format_truncated_list(paths.values())}, "
            "which exists only during the build",
            "Package that file, and compute its path at run time from /proc/self/exe, dladdr() or "
            "__file__. If the path is only printed or is an unused default, list the file that "
            "contains it in verify.build-paths.",
        )
