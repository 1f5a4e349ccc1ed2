"""A hook for the build's Python that caches the C code which Cython generates.

Each variant has separate entries, because the C code depends on the Python that runs Cython.
Cython's built-in cache is not used, as its key omits the module name and the global options.

Usage, after setuptools_hook.py: cython_hook.py CACHE_DIRECTORY SCRIPT [ARGUMENT...]
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import inspect
import io
import marshal
import os
import re
import runpy
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# The cache key depends on Cython's internals. Increase this after tests/backends/test_cython.py
# passes with a newer release.
_MAX_CYTHON_VERSION = (3, 3)
# The path of a shared environment is a hash of its packages. Private ones do not use this hook.
_ENVIRONMENT_PREFIXES = (f"{sys.prefix}/", f"{sys.base_prefix}/")
# Cython reads none of these environment variables, which differ between builds of the same sources.
_VOLATILE_VARIABLES = (
    *("MANYBUILD_STARTED_BY", "SOURCE_DATE_EPOCH"),
    *("MANYBUILD_JOBS", "MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"),
)
_OUTPUT_ATTRIBUTES = ("c_file", "h_file", "api_file", "i_file")
_HOOK_FILE = os.path.abspath(__file__)
_EXPECTED_PARAMETERS = ["source", "options", "full_module_name", "context"]
_opened_path_sets: list[set[str]] = []  # Has one element while Cython runs.


def _read_bytes(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _list_declaration_files(root: str, visited: set[str]) -> Iterator[str]:
    """Yield the files below `root` that affect how a cimport or an include resolves."""
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            yield directory
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(set(subdirectories) - {".git", "__pycache__"})
        for name in names:
            if name.endswith((".pxd", ".pxi")) or name.startswith("__init__."):
                yield os.path.join(directory, name)


def _hash_path(path: str) -> bytes:
    content = _read_bytes(path) if os.path.isfile(path) else os.fsencode(os.path.realpath(path))
    return hashlib.sha256(content).digest()


def _hash_inputs(source: str, include_path: list[str]) -> dict[str, bytes]:
    """Hash `source`, the build's scripts, and every file that a cimport could resolve to."""
    find_package_root = importlib.import_module("Cython.Utils").find_root_package_dir
    search_directories = [os.path.dirname(source), *include_path, *sys.path]
    scripts = (
        getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
    )
    paths = {source, "setup.py", *(path for path in scripts if path)}
    paths.add(_HOOK_FILE)  # A change to this file invalidates the cache.
    roots = {
        find_package_root(os.path.abspath(os.path.join(directory, "_")))
        for directory in search_directories
    }
    for root in roots:
        if not f"{root}/".startswith(_ENVIRONMENT_PREFIXES):
            paths.update(_list_declaration_files(root, set()))
    project_paths = sorted(
        p for p in map(os.path.abspath, paths) if not p.startswith(_ENVIRONMENT_PREFIXES)
    )
    return {path: _hash_path(path) for path in project_paths if os.path.exists(path)}


def _describe_settings(options: Any) -> str:
    def list_attributes(namespace: Any) -> list[tuple[str, Any]]:
        return [
            (name, value)
            for name, value in sorted(vars(namespace).items())
            if not (callable(value) or isinstance(value, ModuleType) or name.startswith("__"))
            # These attributes are not compiler settings.
            and name not in ("directive_types", "DEFER_ANALYSIS_OF_ARGUMENTS")
        ]

    global_options = list_attributes(importlib.import_module("Cython.Compiler.Options"))
    host_state = (sys.version, sys.path, os.uname(), os.getcwd())
    variables = sorted(item for item in os.environ.items() if item[0] not in _VOLATILE_VARIABLES)
    return repr((list_attributes(options), global_options, host_state, variables))


def _record_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _opened_path_sets and not isinstance(arguments[0], int):
        _opened_path_sets[0].add(os.path.abspath(os.fsdecode(arguments[0])))


def enable_translation_cache(cache_directory: str) -> None:
    main = importlib.import_module("Cython.Compiler.Main")
    translate: Any = getattr(main, "run_pipeline", None)
    version = importlib.import_module("Cython").__version__
    if (
        tuple(map(int, re.findall(r"\d+", version)[:2])) > _MAX_CYTHON_VERSION
        or not translate
        or [*inspect.signature(translate).parameters] != _EXPECTED_PARAMETERS
    ):
        print(
            f"manybuild: Cython {version} runs unpatched, so its output is not cached "
            f"(newest tested version: {'.'.join(map(str, _MAX_CYTHON_VERSION))})",
            file=sys.stderr,
        )
        return
    sys.addaudithook(_record_opened_file)

    def run_pipeline(
        source: str, options: Any, full_module_name: Any = None, context: Any = None
    ) -> Any:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or " at 0x" in (settings := _describe_settings(options)):
            return translate(source, options, full_module_name, context)
        inputs = _hash_inputs(source, getattr(context, "include_directories", options.include_path))
        identity = ascii((source, full_module_name, settings, inputs))
        path = os.path.join(cache_directory, hashlib.sha256(identity.encode()).hexdigest())
        try:
            result_paths, files, cached_stderr = marshal.loads(zlib.decompress(_read_bytes(path)))
        except (FileNotFoundError, zlib.error):
            pass
        else:
            os.utime(path)  # Update the mtime for LRU eviction.
            for name, content in files.items():
                with open(name, "wb") as file:
                    file.write(content)
            sys.stderr.write(
                f"{cached_stderr}manybuild: reused Cython's cached output for {source}\n"
            )
            result = main.CompilationResult()
            vars(result).update(result_paths, num_errors=0)
            return result

        opened_paths: set[str] = set()
        _opened_path_sets.append(opened_paths)
        try:
            with contextlib.redirect_stderr(messages := io.StringIO()):
                result = translate(source, options, full_module_name, context)
        finally:
            _opened_path_sets.clear()
            sys.stderr.write(messages.getvalue())
        result_attributes = {
            name: getattr(result, name) for name in (*_OUTPUT_ATTRIBUTES, "main_source_file")
        }
        result_paths = {
            name: os.fsdecode(os.fsencode(path)) for name, path in result_attributes.items() if path
        }
        outputs = {
            os.path.abspath(result_paths[name])
            for name in _OUTPUT_ATTRIBUTES
            if name in result_paths
        }
        untracked_paths = opened_paths - {*outputs, *inputs, os.devnull}
        # Examples of untracked paths: an include with another suffix, or an annotation report.
        if result.num_errors or not all(
            name.startswith(_ENVIRONMENT_PREFIXES) for name in untracked_paths
        ):
            return result
        entry = (result_paths, {name: _read_bytes(name) for name in outputs}, messages.getvalue())
        os.makedirs(cache_directory, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache_directory, delete=False) as temporary_file:
            temporary_file.write(zlib.compress(marshal.dumps(entry), 1))
        os.replace(temporary_file.name, path)
        return result

    vars(main)["run_pipeline"] = run_pipeline


if __name__ == "__main__":
    enable_translation_cache(sys.argv[1])
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
