"""One cacheable compiler call, with all inputs that are known before preprocessing."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from manybuild.compile import environment, tracer
from manybuild.compile.args import nvcc
from manybuild.compile.args.command import CompileCommand, Compiler
from manybuild.compile.cache.file_hashes import FileHashCache
from manybuild.compile.cache.path_lookups import LookupContext, PathLookups
from manybuild.compile.cache.prefix_map import PREFIX_MAP_OPTIONS, PrefixMap
from manybuild.compile.trace import Trace, parse_trace_report
from manybuild.util.files import hash_value

# A component of every cache key. Increment it whenever entries of an earlier version may be unsafe.
KEY_FORMAT = 3


class InputObserver(Protocol):
    """A recorder of the inputs of a variant's compilers, for its artifacts' identity."""

    def record_call(self, arguments: Sequence[str], cwd: str, env: Mapping[str, str]) -> None: ...
    def record_files(self, paths: Iterable[str]) -> None: ...


class VariantContext(Struct, kw_only=True):
    """The state shared by all compiler calls of one variant."""

    directory: Path
    prefix_map: PrefixMap
    file_hashes: FileHashCache
    secrets: Collection[bytes]
    observer: InputObserver

    @property
    def temporary_directory(self) -> Path:
        return self.directory / "tmp"

    def report_trace(self, trace: Trace) -> None:
        self._report_reads((path, access.kinds) for path, access in trace.items() if access.is_file)

    def report_lookups(self, lookups: PathLookups) -> None:
        self._report_reads((path, kinds) for path, kinds, _ in lookups.existing_paths)

    def _report_reads(self, accesses: Iterable[tuple[str, int]]) -> None:
        """Report the files that were read outside the mapped directories to the observer."""
        self.observer.record_files(
            path
            for path, kinds in accesses
            if kinds & (tracer.READ | tracer.WRITE) == tracer.READ
            and path.startswith("/")
            and not path.startswith(self.prefix_map.directories)
        )


class Invocation:
    def __init__(
        self,
        compiler: Compiler,
        call: CompileCommand,
        cwd: str,
        env: Mapping[str, str],
        variant: VariantContext,
    ) -> None:
        self.compiler, self.call, self.cwd, self.variant = compiler, call, cwd, variant
        self.prefix_map = variant.prefix_map.add_entry(cwd, ".")
        self.env = environment.select_variables(
            {name: value for name, value in env.items() if name not in nvcc.OPTION_ENV_VARS},
            wrapper_script=read_wrapper_script(compiler),
        )
        self.lookup_context = LookupContext(
            cwd, call.include_directories, variant.prefix_map, variant.file_hashes
        )
        self.source_name = self.get_object_path(call.source)

    def get_object_path(self, path: str) -> str:
        """Return `path` as embedded in object files: normalized and prefix-mapped."""
        absolute_path = os.path.normpath(self.lookup_context.make_absolute(path))
        return self.prefix_map.map_argument(absolute_path, marked=False)

    def parse_trace(self, report: bytes) -> Trace:
        # The compiler's identity covers its command, which for nvcc includes the host compiler's
        # wrapper script. nvcc lists the temporary directory, to find an unused name.
        ignored_paths = (*self.compiler.command, str(self.variant.temporary_directory))
        trace = parse_trace_report(report, ignored_paths)
        self.variant.report_trace(trace)
        return trace

    def contains_secret(self, content: bytes) -> bool:
        return any(secret in content for secret in self.variant.secrets)

    @cached_property
    def keyed_variables(self) -> list[str]:
        variables = environment.get_keyed_variables(self.env)
        return [self.prefix_map.map_argument(f"{name}={value}") for name, value in variables]

    @cached_property
    def tools_digest(self) -> str:
        """A hash of the compiler, the assembler on the PATH and the environment."""
        compiler_key = (self.compiler.kind, self.compiler.identity, self.compiler.is_cxx)
        return hash_value(
            ascii((KEY_FORMAT, compiler_key, self._identify_assembler(), self.keyed_variables))
        )

    @cached_property
    def options_digest(self) -> str:
        """A hash of `tools_digest` and of all options except macros and the include path."""
        options, mapped_prefixes = [], [self.cwd]
        for option in self.call.options:
            if option.startswith(PREFIX_MAP_OPTIONS):
                mapped_prefixes.append(option.partition("=")[2].rpartition("=")[0])
                option = self.prefix_map.map_argument(option)
            options.append(option)
        # Mapping a parent directory leaves the rest of the path in the object.
        path_suffixes = [
            directory.removeprefix(prefix)
            for prefix in mapped_prefixes
            for directory in self.prefix_map.directories
            if directory.startswith(prefix)
        ]
        return hash_value(ascii((self.tools_digest, options, path_suffixes)))

    def _identify_assembler(self) -> str:
        if not (path := shutil.which("as", path=self.env.get("PATH", os.defpath))):
            return ""
        real_path = os.path.realpath(path)
        encoded_path = self.variant.prefix_map.encode_path(real_path)
        if encoded_path != real_path or not (version := tracer.get_file_version(real_path)):
            return encoded_path  # The name of a managed toolchain is a hash of its packages.
        return self.variant.file_hashes.get_hash(real_path, version).digest


def read_wrapper_script(compiler: Compiler) -> bytes | None:
    """Return the content of the wrapper `compiler` (empty for ELF), or None if not a wrapper."""
    with open(compiler.command[0], "rb") as file:
        if (magic := file.read(4)) != b"\x7fELF":
            return magic + file.read()
    return b"" if compiler.kind == "hip" else None
