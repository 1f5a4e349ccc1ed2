"""Parse and adjust gcc command lines."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from manybuild.compile.args.command import (
    CompileCommand,
    Compiler,
    Option,
    ThreadOptions,
    expand_response_files,
    is_probe,
    make_arguments_portable,
    split_options,
)
from manybuild.compile.args.safe_options import require_safe_option
from manybuild.compile.errors import UncacheableError

# Without it, gcc opens a system header by its real path if that is shorter. A trace would then omit
# the intermediate symlinks, and objects would depend on the length of a variant's id.
LITERAL_HEADER_PATHS = "-fno-canonical-system-headers"

_INCLUDE_DIRECTORY_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
_FORCED_INCLUDE_OPTIONS = ("-include-pch", "-include", "-imacros")
_LINK_OPTIONS = ("-L", "-l", "-Wl,", "-Xlinker")
_FLAGS_WITH_VALUE = {
    *_INCLUDE_DIRECTORY_OPTIONS,
    *_FORCED_INCLUDE_OPTIONS,
    *("-D", "-U", "-L", "-l", "-Xlinker", "-o", "-x", "-MF", "-MT", "-MQ", "--param"),
    *("-Xclang", "-Xassembler", "-Xpreprocessor", "-mllvm", "-target", "-isysroot", "--sysroot"),
}
_CXX_SOURCE_SUFFIXES = (".cc", ".cpp", ".cxx", ".c++", ".cp", ".C", ".CPP")
_CXX_HEADER_SUFFIXES = (".hpp", ".hxx", ".hh")
_CXX_SUFFIXES = (*_CXX_SOURCE_SUFFIXES, *_CXX_HEADER_SUFFIXES)
# The values of -x, and the equivalent file suffixes.
_SOURCE_TYPES = ("c", "c++", "assembler-with-cpp", ".c", ".S", ".sx", *_CXX_SOURCE_SUFFIXES)
_HEADER_TYPES = ("c-header", "c++-header", ".h", *_CXX_HEADER_SUFFIXES)
_HIP_TYPES = ("hip", ".hip", ".cu")


def adjust_arguments(arguments: Sequence[str], compiler: Compiler, cwd: str) -> list[str]:
    """Return `arguments` with the variant's settings from `compiler` applied."""
    expanded_arguments = expand_response_files(arguments, cwd)
    # A link may use a response file because its objects don't fit on a command line.
    adjusted_arguments = make_arguments_portable(
        expanded_arguments if "-c" in expanded_arguments else arguments, compiler
    )
    if compiler.cxx_standard and _is_cxx(adjusted_arguments, compiler):
        standard_options = [
            argument for argument in adjusted_arguments if argument.startswith("-std=")
        ]
        dialect = "c" if standard_options and standard_options[-1].startswith("-std=c") else "gnu"
        adjusted_arguments = [
            argument for argument in adjusted_arguments if argument not in standard_options
        ]
        adjusted_arguments.append(f"-std={dialect}++{compiler.cxx_standard}")
    is_compile = bool({"-c", "-E", "-S"} & set(adjusted_arguments))
    if compiler.warnings_as_errors is not None and not is_probe(adjusted_arguments, cwd):
        if compiler.warnings_as_errors:
            adjusted_arguments += ["-Werror"] if is_compile else []
        else:
            adjusted_arguments = [
                a for a in adjusted_arguments if not a.startswith(("-Werror", "-pedantic-errors"))
            ]
    if compiler.debug:
        adjusted_arguments = [
            a for a in adjusted_arguments if a not in ("-s", "-DNDEBUG", "-Wl,-s")
        ] + ["-O0", "-g"]
    return [
        *compiler.flags,
        *adjusted_arguments,
        *compiler.late_flags,
        *(() if is_compile else compiler.link_flags),
    ]


def _is_cxx(arguments: Sequence[str], compiler: Compiler) -> bool:
    options = list(split_options(arguments, _FLAGS_WITH_VALUE))
    if languages := ["".join(option)[2:] for option in options if option[0].startswith("-x")]:
        return languages[-1].startswith(("c++", "hip"))
    suffixes = (*_CXX_SUFFIXES, ".c", ".h", ".hip", ".cu") if compiler.is_cxx else _CXX_SUFFIXES
    return any(not flag.startswith("-") and flag.endswith(suffixes) for flag, *_ in options)


def parse_call(
    arguments: Sequence[str], compiler: Compiler, cwd: str, env: Mapping[str, str]
) -> CompileCommand | None:
    """Parse `arguments`, or return None if they are not a compile.

    Raise `UncacheableError` if the compile is not safe to cache.
    """
    options = list(split_options(arguments, _FLAGS_WITH_VALUE))
    sources = [flag for flag, *_ in options if not flag.startswith("-")]
    languages = ["".join(option)[2:] for option in options if option[0].startswith("-x")]
    source_type = languages[-1] if languages else Path(sources[0]).suffix if sources else ""
    call = CompileCommand(is_precompiled_header=source_type in _HEADER_TYPES)
    if {"-E", "-M", "-MM"} & set(arguments) or not (
        "-c" in arguments or call.is_precompiled_header
    ):
        return None
    for option, original in _unwrap_frontend_options(options):
        if not _parse_output_option(option, call) and option != ("-emit-pch",):
            call.preprocessor_arguments += original
            if option[0].startswith("-"):
                _parse_option(option, call, compiler)
    call.set_source(sources)
    if any(flag.startswith("-x") for flag, *_ in options[options.index((call.source,)) :]):
        raise UncacheableError("the option -x follows the source, to which it does not apply")
    cacheable_types = _SOURCE_TYPES + _HEADER_TYPES + (_HIP_TYPES if compiler.kind == "hip" else ())
    if source_type not in cacheable_types:
        raise UncacheableError(f"sources of type {source_type or call.source} are not cached")
    if not compiler.is_clang and compiler.kind == "gcc" and _get_lto_option(call.options):
        call.path_embedding_option = "-flto"
    return call


def _unwrap_frontend_options(options: Sequence[Option]) -> Iterator[tuple[Option, Option]]:
    """Yield each option with its arguments. CMake passes precompiled headers through -Xclang."""
    remaining = iter(options)
    for option in remaining:
        if option in (("-Xclang", "-include"), ("-Xclang", "-include-pch")):
            value = next(remaining, ("",))
            yield (option[1], value[-1]), (*option, *value)
        elif option in (("-Xclang", "-emit-pch"), ("-Xclang", "-fno-pch-timestamp")):
            yield option[1:], option
        else:
            yield option, option


def _parse_output_option(option: Option, call: CompileCommand) -> bool:
    """Store `option` in `call` and return True if it selects the mode or names an output."""
    flag, option_text = option[0], "".join(option)
    if flag.startswith("-o"):
        call.output = option_text[2:]
    elif flag in ("-MD", "-MMD"):
        call.writes_depfile = True
    elif flag.startswith("-MF"):
        call.depfile = option_text[3:]
    elif flag.startswith(("-MT", "-MQ")):
        call.depfile_targets.append(
            option_text[3:] if flag.startswith("-MT") else escape_make_path(option_text[3:])
        )
    elif flag == "-MP":
        call.has_phony_targets = True
    else:
        return flag == "-c"
    return True


def _parse_option(option: Option, call: CompileCommand, compiler: Compiler) -> None:
    flag, option_text = option[0], "".join(option)
    if flag.startswith(("-D", "-U")):
        call.macros.append(option_text)
    elif name := next(filter(flag.startswith, _FORCED_INCLUDE_OPTIONS), None):
        call.forced_includes.append((name, option_text.removeprefix(name)))
    elif name := next(filter(flag.startswith, _INCLUDE_DIRECTORY_OPTIONS), None):
        path = option_text.removeprefix(name)
        if path.startswith(("-", "=", "$")):  # Not a literal file system path.
            raise UncacheableError(f"the option {option_text} is not known to be safe")
        call.include_directories.append((name, path))
        # A lookup can end before it reaches any directory, if it starts after the last one.
        if name == "-idirafter":
            call.options.append(option_text)
    elif flag.startswith(_LINK_OPTIONS):
        if compiler.is_clang:  # clang warns about unused linker options.
            call.options += option
    else:
        if not flag.startswith("-x") and (compiler.is_clang or flag != "-grecord-gcc-switches"):
            require_safe_option(" ".join(option), "gcc", "gcc-features")
        call.options += option


def require_safe_host_options(arguments: Sequence[str], compiler: Compiler) -> None:
    """Raise `UncacheableError` unless `arguments` for nvcc's host compiler are safe to cache."""
    for option in split_options(arguments, _FLAGS_WITH_VALUE):
        _parse_option(option, CompileCommand(), compiler)


def get_preprocessor_commands(
    base_command: Sequence[str], call: CompileCommand, compiler: Compiler
) -> list[list[str]]:
    # gcc then loads a precompiled header as the compile does, instead of the header's text.
    mode = ["-E"] if compiler.is_clang or call.is_precompiled_header else ["-fpch-preprocess", "-E"]
    return [[*base_command, *call.preprocessor_arguments, *mode]]


def get_seed_options(call: CompileCommand, compiler: Compiler, seed: str) -> list[str]:
    """Return options that derive the compiler's otherwise random symbol names from `seed`."""
    has_seed = any(option.startswith("-frandom-seed") for option in call.options)
    return [f"-frandom-seed={seed}"] if call.path_embedding_option and not has_seed else []


def _get_lto_option(arguments: Sequence[str]) -> str:
    """Return the -flto option that is in effect, or ""."""
    modes = [a for a in arguments if a == "-fno-lto" or a.partition("=")[0] == "-flto"]
    return modes[-1] if modes and modes[-1] != "-fno-lto" else ""


def get_thread_options(arguments: Sequence[str], compiler: Compiler) -> ThreadOptions | None:
    """Return a function that formats the parallelism options of an LTO link, or else None.

    The output is identical for any core count.
    """
    if not (mode := _get_lto_option(arguments)) or {"-c", "-S", "-E"} & set(arguments):
        return None
    if not compiler.is_clang:
        return lambda core_count: [f"-flto={core_count}"]
    return (lambda core_count: [f"-flto-jobs={core_count}"]) if mode == "-flto=thin" else None


def write_depfile(call: CompileCommand, included_files: Iterable[str], cwd: str) -> None:
    files = [
        escape_make_path(name) for name in included_files if os.path.exists(os.path.join(cwd, name))
    ]
    rules = [
        f"{' '.join(call.depfile_targets or [escape_make_path(call.output)])}: {' '.join(files)}"
    ]
    if call.has_phony_targets:
        rules += [f"{name}:" for name in files[1:]]
    Path(cwd, call.get_depfile()).write_bytes(os.fsencode("\n".join(rules) + "\n"))


def escape_make_path(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")
