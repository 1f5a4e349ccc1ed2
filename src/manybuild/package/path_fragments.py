"""Find the paths that a file stores as fragments, and that its code concatenates at run time.

An optimiser replaces a copy of a string literal, as in `std::string(DATADIR)`, with stores of
16-byte constants or of 8-byte immediates. The whole literal is then absent from the binary.
"""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

IMMEDIATE_BYTES = 8
_VECTOR_BYTES = 16
_MAX_IMMEDIATE_DISTANCE = 64  # Bytes of code between the stores of two consecutive immediates.
_STRING_TERMINATORS = "\0\"'%{"  # Or the start of a placeholder in a format string.
# The start of "/data.txt" or "%s/data.txt", and not a part of a longer path or URL.
_LEADING_SLASH = re.compile(r"(?:[^\w./-]|%s|\A)/\Z")


def has_inlined_string(content: str, text: str) -> bool:
    """Return whether `content` inlines the first 16 bytes of `text` as a constant or immediates."""
    first, second = (re.escape(text[i : i + IMMEDIATE_BYTES]) for i in (0, IMMEDIATE_BYTES))
    pattern = rf"{first}(?:{second}(?!{re.escape(text[_VECTOR_BYTES:])})"
    pattern += rf"|.{{1,{_MAX_IMMEDIATE_DISTANCE}}}{second})"
    return any(
        match.start() % _VECTOR_BYTES == 0 or len(match[0]) > _VECTOR_BYTES
        for match in re.finditer(pattern, content, re.DOTALL)
        if not content.startswith(text, match.start())
    )


def list_spellings(match: re.Match[str], path: str) -> list[str]:
    """Return `path`, and the paths that `match` encodes if it is a series of 16-byte constants.

    `path` is `match` with its install prefix mapped to the staging directory. The last constant
    overlaps the previous one, or the remainder is in immediates and unrelated constants follow.
    """
    length, is_terminated = len(match[0]), match.string.startswith("\0", match.end())
    # A series ends at a 16-byte boundary, with or without the terminating NUL.
    is_plain_string = is_terminated and length % _VECTOR_BYTES not in (0, _VECTOR_BYTES - 1)
    if match.start() % _VECTOR_BYTES or is_plain_string or _expand_path(path):
        return [path]
    spellings = [path]
    for boundary in range(len(path) - length + _VECTOR_BYTES, len(path), _VECTOR_BYTES):
        head, constant = path[:boundary], path[boundary : boundary + _VECTOR_BYTES]
        overlaps = (size for size in range(1, len(constant)) if head.endswith(constant[:size]))
        spellings += filter(os.path.exists, (head + constant[size:] for size in overlaps))
        if not head.endswith("/") and _expand_path(head) and not _expand_path(head + constant[0]):
            spellings.append(head)
    return spellings


def list_completions(path: str, content: str) -> Iterator[Path]:
    """Yield the existing paths that code can construct by appending a string to `path`.

    A directory is completed by the string literals of `content`. An incomplete file name, as in
    "tables/part_%d.bin", is completed by every file that starts with it.
    """
    if not os.path.exists(path):
        yield from _expand_path(path)
    elif os.path.isdir(path):
        for name in sorted(os.listdir(path)):
            if not name.startswith("."):
                for literal in _find_relative_paths(name, content):
                    yield from _expand_path(os.path.join(path, literal))


def _expand_path(path: str) -> list[Path]:
    """Return `path` if it exists, or else the paths that start with it."""
    paths = [path] if os.path.exists(path) else sorted(glob.glob(f"{glob.escape(path)}*"))
    return list(map(Path, paths))


def _find_relative_paths(first_component: str, content: str) -> set[str]:
    """Return the path literals in `content` that start with `first_component`.

    A name such as "data" is too common to be treated as a path without a slash or a file extension.
    """
    literals = set()
    pattern = rf"{re.escape(first_component)}(?:/[\w./+-]*)?(?=[{_STRING_TERMINATORS}])"
    for match in re.finditer(pattern, content):
        preceding = content[max(match.start() - 3, 0) : match.start()]
        is_whole_literal = preceding.endswith(("\0", '"', "'"))
        if _LEADING_SLASH.search(preceding) or (is_whole_literal and re.search("[./]", match[0])):
            literals.add(match[0])
    return literals
