"""A hook for the build's Python that patches setuptools for speed, and then runs a script.

It must work on every supported target Python.

Usage: setuptools_hook.py JOBS WRAPPER_DIRECTORY SCRIPT [ARGUMENT...]
"""

from __future__ import annotations

import copy
import gc
import importlib
import os
import resource
import runpy
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

# The patches replace private methods. Increase this after tests/backends/test_patches.py passes
# with a newer release.
_MAX_SETUPTOOLS_MAJOR_VERSION = 84
# The modules that define unmodified methods.
_STANDARD_MODULE_PREFIXES = ("setuptools.", "distutils.", "Cython.Distutils.")
_COMPILER_NAMES = ("gcc", "g++", "clang", "clang++")
_C_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")


def get_thread_count(requested_count: int) -> int:
    """Limit `requested_count` to what RLIMIT_NOFILE allows: a thread opens up to 3 descriptors."""
    soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, min(requested_count, (soft_limit - 32) // 3))


def enable_parallel_compilation(job_count: int) -> None:
    importlib.import_module("setuptools")  # Selects the distutils implementation.
    compiler_class = importlib.import_module("distutils.ccompiler").CCompiler
    original_compile_file = importlib.import_module(
        "distutils.unixccompiler"
    ).UnixCCompiler._compile
    build_ext_class = importlib.import_module("distutils.command.build_ext").build_ext
    original_compile = compiler_class.compile
    # If distutils does not define this method, the replacement is never called.
    original_build_extensions: Any = getattr(build_ext_class, "_build_extensions_serial", None)

    def is_unpatched(compiler: Any) -> bool:
        # Projects replace _compile to switch the compiler for some files, which is not safe
        # to do from several threads.
        return bool(getattr(compiler._compile, "__func__", None) == original_compile_file)

    @contextmanager
    def open_compile_pool() -> Iterator[Callable[[Any], Any]]:
        """Yield a factory of compiler copies that submit each file to a thread pool."""
        executor, workers = ThreadPoolExecutor(job_count), []

        def create_worker(compiler: Any) -> Any:
            workers.append(worker := copy.copy(compiler))
            worker.futures = []
            worker._compile = lambda *a: worker.futures.append(
                executor.submit(original_compile_file, compiler, *a)
            )
            return worker

        with executor:
            try:
                yield create_worker
            finally:
                for future in (future for worker in workers for future in worker.futures):
                    future.cancel()

    def compile_sources(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_unpatched(self):
            return original_compile(self, *args, **kwargs)
        with open_compile_pool() as create_worker:
            object_paths = original_compile(worker := create_worker(self), *args, **kwargs)
            for future in worker.futures:
                future.result()
        return object_paths

    def build_extensions(self: Any) -> None:
        """Submit every extension's compiles, then link in the project's order."""
        compiler, build_temp = self.compiler, self.build_temp
        source_counts = Counter(os.path.abspath(s) for e in self.extensions for s in e.sources)
        if (
            not is_unpatched(compiler)
            or not getattr(self.build_extension, "__module__", "").startswith(
                _STANDARD_MODULE_PREFIXES
            )
            or getattr(self, "shlib_compiler", None)
            # Each extension that shares such a source would write the same C file.
            or any(
                count > 1 and not name.endswith(_C_SOURCE_SUFFIXES)
                for name, count in source_counts.items()
            )
        ):
            original_build_extensions(self)
            return
        used_stems: set[str] = set()
        pending_links: list[tuple[Any, Any, Any, Any]] = []

        def start_extension(extension: Any, worker: Any) -> None:
            object_stems = {
                os.path.splitext(os.path.abspath(name))[0] for name in extension.sources
            }
            self.build_temp = (
                os.path.join(build_temp, extension.name)
                if object_stems & used_stems
                else build_temp
            )
            used_stems.update(object_stems)
            worker.link_shared_object = lambda *a, **k: pending_links.append(
                (extension, worker, a, k)
            )
            self.compiler = worker
            try:
                self.build_extension(extension)
            finally:
                self.compiler, self.build_temp = compiler, build_temp

        with open_compile_pool() as create_worker:
            for extension in self.extensions:
                with self._filter_build_errors(extension):
                    start_extension(extension, create_worker(compiler))
            for extension, worker, args, kwargs in pending_links:
                with self._filter_build_errors(extension):
                    for future in worker.futures:
                        future.result()
                    compiler.link_shared_object(*args, **kwargs)

    compiler_class.compile = compile_sources
    build_ext_class._build_extensions_serial = build_extensions


def bypass_compiler_wrappers(wrapper_directory: str) -> None:
    """Send calls of the wrappers in `wrapper_directory` directly to the compile server.

    This avoids starting a Python interpreter for each call.
    """
    original_check_call, server_by_wrapper = subprocess.check_call, {}
    for path in filter(os.path.exists, (f"{wrapper_directory}/{name}" for name in _COMPILER_NAMES)):
        with open(path, "rb") as script:
            *_, client, address, session, name, _ = shlex.split(os.fsdecode(script.read()))
        server_by_wrapper[path] = (address, session, name)
    send_request = runpy.run_path(client)["send_request"] if server_by_wrapper else None

    def check_call(command: Any, *extra_args: Any, **options: Any) -> int:
        is_simple_call = isinstance(command, list) and not extra_args and options.keys() <= {"env"}
        # A project that has redirected sys.stdout does not expect its compiler's output there.
        has_original_streams = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
        if (
            send_request
            and is_simple_call
            and has_original_streams
            and (server := server_by_wrapper.get(next(iter(command), "")))
        ):
            call_env = os.environ if options.get("env") is None else options["env"]
            env = {os.fsencode(name): os.fsencode(value) for name, value in call_env.items()}
            replacement_command, exit_code = send_request(
                *server, [os.fsdecode(a) for a in command[1:]], env
            )
            if exit_code:
                raise subprocess.CalledProcessError(exit_code, command)
            if not replacement_command:
                return 0
        return original_check_call(command, *extra_args, **options)

    vars(subprocess)["check_call"] = check_call


def disable_wheel_compression() -> None:
    """Make bdist_wheel skip compression, which takes seconds for GPU code.

    The wheel is unpacked immediately afterwards.
    """
    distribution_class = importlib.import_module("setuptools").Distribution
    original_run_command = distribution_class.run_command

    def run_command(self: Any, name: str) -> None:
        command = self.get_command_obj(name) if name == "bdist_wheel" else None
        if command and getattr(command, "compression", None) == "deflated":
            command.compression = "stored"
        original_run_command(self, name)

    distribution_class.run_command = run_command


def apply_patches(job_count: int, wrapper_directory: str) -> None:
    """Apply every patch, unless the installed setuptools is newer than the tested releases."""
    version = importlib.import_module("setuptools").__version__
    major_version = version.partition(".")[0]
    if not major_version.isdigit() or int(major_version) > _MAX_SETUPTOOLS_MAJOR_VERSION:
        print(
            f"manybuild: setuptools {version} runs unpatched, so files compile serially "
            f"(newest tested major version: {_MAX_SETUPTOOLS_MAJOR_VERSION})",
            file=sys.stderr,
        )
        return
    enable_parallel_compilation(get_thread_count(job_count))
    bypass_compiler_wrappers(wrapper_directory)
    disable_wheel_compression()


if __name__ == "__main__":
    # The modules in this script's directory must not shadow the project's modules.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    gc.set_threshold(100_000)  # Otherwise garbage collection takes a fifth of Cython's time.
    apply_patches(int(sys.argv[1]), sys.argv[2])
    gc.freeze()  # Exclude setuptools' objects from garbage collection, including at exit.
    sys.argv = sys.argv[3:]
    runpy.run_path(sys.argv[0], run_name="__main__")
