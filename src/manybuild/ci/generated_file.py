"""Read and rewrite a committed text file, preserving its byte order mark and line endings."""

import codecs
from pathlib import Path

from manybuild.errors import UsageError
from manybuild.util.files import write_atomic


def read_text(path: Path) -> str:
    """Return the text of `path` with LF line endings, or "" if it does not exist."""
    content = _read_bytes(path)
    if b"\0" in content:
        raise UsageError(f"{path} is not UTF-8", "Save it as UTF-8.")
    return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def write_text(path: Path, text: str) -> None:
    original_content = _read_bytes(path)
    if b"\r\n" in original_content:
        text = text.replace("\n", "\r\n")
    byte_order_mark = codecs.BOM_UTF8 if original_content.startswith(codecs.BOM_UTF8) else b""
    write_atomic(path.resolve(), byte_order_mark + text.encode(errors="surrogateescape"))


def _read_bytes(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
