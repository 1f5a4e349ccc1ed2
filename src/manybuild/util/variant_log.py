"""A variant's log file, with secrets redacted."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from manybuild.util.files import annotate_os_error
from manybuild.util.redaction import create_redactor, declare_secret_names, get_secret_values


class VariantLog:
    def __init__(self, path: Path, *, secret_names: Collection[str] = ()) -> None:
        self.path = path
        declare_secret_names(secret_names)
        self.redact = create_redactor(get_secret_values(secret_names))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def write_line(self, text: str) -> None:
        with annotate_os_error(self.path), self.path.open("ab") as file:
            file.write(os.fsencode(self.redact(text) + "\n"))

    def write_chunks(self, chunks: Iterable[bytes]) -> None:
        """Write `chunks` as complete lines, so that no secret is split between two writes."""
        pending_chunks: list[bytes] = []
        for chunk in chunks:
            lines, newline, partial_line = chunk.rpartition(b"\n")
            if newline:
                self.write_line(os.fsdecode(b"".join([*pending_chunks, lines])))
                pending_chunks.clear()
            pending_chunks.append(partial_line)
        if any(pending_chunks):
            self.write_line(os.fsdecode(b"".join(pending_chunks)))
