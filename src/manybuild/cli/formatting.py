"""Plain text and JSON output."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from manybuild import api


def print_json(value: object) -> None:
    encoded = msgspec.json.encode(value, enc_hook=str)
    sys.stdout.buffer.write(msgspec.json.format(encoded) + b"\n")


def format_table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Return `rows` as aligned columns. Lines are never wrapped, so that paths can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)
    return "\n".join(indent + line.rstrip() for line in lines)


def format_path(absolute_path: Path) -> str:
    """Return `absolute_path` relative to the current directory, or unchanged if outside it."""
    cwd = Path.cwd()
    return str(
        absolute_path.relative_to(cwd) if absolute_path.is_relative_to(cwd) else absolute_path
    )


def sanitize_text(text: str) -> str:
    """Replace unprintable characters, such as terminal and bidi controls, in untrusted `text`."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_size(byte_count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if byte_count < 1000:
            precision = 1 if unit == "MB" else 0
            return f"{byte_count:.{precision}f} {unit}"
        byte_count /= 1000
    return f"{byte_count:.1f} GB"


def format_duration(seconds: float) -> str:
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remaining_seconds:02}s" if minutes else f"{seconds:.1f}s"


def print_note(lines: str | Iterable[str]) -> None:
    """Print `lines` to stderr, so that stdout contains only the result."""
    sys.stderr.write((lines if isinstance(lines, str) else "\n".join(lines)) + "\n")
    sys.stderr.flush()


def print_notice(notice: api.Notice) -> None:
    """Print `notice` to stderr. This is the `on_event` callback of most commands."""
    print_note(notice.message)
