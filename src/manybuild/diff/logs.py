"""Extract the flags of the CMake and compiler command lines in a log."""

import re
import shlex
from collections.abc import Iterator
from functools import partial
from typing import IO

from manybuild.diagnose import log_reader
from manybuild.util.redaction import strip_url_credentials

_MAX_LINE_BYTES = 1 << 17
_TOOL_PATTERNS = {
    "cmake": r"cmake3?",
    "nvcc": r"nvcc",
    "hipcc": r"hipcc|hip-clang\+\+",
    "C++": r"[gc]\+\+|clang\+\+|icpx|cl",
    "C": r"g?cc|clang|icx",
}
_COMMAND = re.compile(
    r"""(?:^|(?<=[\s/\\"']))(?:\w+-\w+-(?:\w+-){1,2})?"""
    rf"""({"|".join(_TOOL_PATTERNS.values())})(?:-[\d.]+)?(?:\.exe)?["']?,? +(?=\S)"""
)
_COMMAND_PREFILTER = re.compile(rb"cmake|cc|\+\+|clang|ic?px|icx|cl[. ]")
_JOINED_VALUE_FLAGS = ("-D", "-U", "-I", "-L", "-l", "-G", "/D", "/I")
_SEPARATE_VALUE_FLAG = re.compile(
    r"-(?:isystem|include|iquote|isysroot|x|arch|code|gencode|ccbin|std|target|X\w+|[ATC])"
    r"|--(?:compiler-options|generate-code|threads|sysroot|toolchain|preset)"
)
_MSVC_FLAG = re.compile(r"/(?!c$|Fo|Fd|Tp|Tc)[A-Za-z][^/]*$")
_PER_FILE_FLAGS = ("-o", "-MF", "-MT", "-MQ", "--dependency-output", "-S", "-B")
_CMAKE_ACTIONS = ("-E", "-P", "--build", "--install", "--version")
# Directories whose names differ between any two runs, or any two variants.
_VOLATILE_PATH_REPLACEMENTS = {
    r"/[^\s=:;,]*/work/[^/\s]+-[0-9a-f]{10}/[^/\s=]+": "$WORK",
    r"(?<=/)(pip-[a-z-]+-|build-env-|\.?tmp)\w{6,10}(?![\w.])": r"\1*",
}


def describe_log(stream: IO[bytes]) -> dict[str, frozenset[str]]:
    """Return, for each tool in the log `stream`, the union of its commands' flags."""
    flags_by_tool: dict[str, set[str]] = {}
    for line in _read_command_lines(stream):
        for match in _COMMAND.finditer(line, 0, 2000):
            tool = next(
                name for name, pattern in _TOOL_PATTERNS.items() if re.fullmatch(pattern, match[1])
            )
            arguments = _split_command_line(line[match.end() :])
            if not arguments or (tool == "cmake" and arguments[0] in _CMAKE_ACTIONS):
                continue
            # A message may contain a compiler's name too, but rarely followed by a flag.
            if any(re.match(r"-\w|--\w|/[A-Za-z]\w*$", argument) for argument in arguments[:3]):
                is_link = tool != "cmake" and not {"-c", "/c", "-dc", "--compile"} & set(arguments)
                key = f"{tool} (linking)" if is_link else tool
                flags_by_tool.setdefault(key, set()).update(_extract_flags(arguments, tool))
                break
    return {tool: frozenset(flags) for tool, flags in sorted(flags_by_tool.items())}


def _read_command_lines(stream: IO[bytes]) -> Iterator[str]:
    pending = ""
    for raw_line in iter(partial(stream.readline, _MAX_LINE_BYTES), b""):
        if pending or _COMMAND_PREFILTER.search(raw_line):
            pending += log_reader.normalize_line(raw_line)
            if pending.endswith(" \\") and len(pending) < _MAX_LINE_BYTES:
                pending = pending[:-1]
            else:
                yield pending
                pending = ""
    yield pending


def _split_command_line(text: str) -> list[str]:
    for pattern, replacement in _VOLATILE_PATH_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    text = strip_url_credentials(text).partition(" && ")[0].replace("', '", " ")
    try:
        return shlex.split(text) if re.search("[\"']", text) else text.split()
    except ValueError:  # The line was truncated inside a quoted string.
        return text.replace("']", " ").split()


def _extract_flags(arguments: list[str], tool: str) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        if argument in _PER_FILE_FLAGS:
            next(remaining, "")
            continue
        if argument in _JOINED_VALUE_FLAGS:
            argument += next(remaining, "")
        elif _SEPARATE_VALUE_FLAG.fullmatch(argument):
            argument += "=" + next(remaining, "")
        if tool == "cmake" and (define := re.fullmatch(r"(-D[^:=]+)(?::\w+)?=(.*)", argument)):
            # An unintended difference is usually one extra flag inside CMAKE_CXX_FLAGS.
            values = define[2].split() if "FLAGS" in define[1] else [define[2]]
            yield from (f"{define[1]}={value}" for value in values)
        elif re.match(r"-(?!c$|[SB]/)", argument) or (
            tool != "cmake" and _MSVC_FLAG.match(argument)
        ):
            yield argument
