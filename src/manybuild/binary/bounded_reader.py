"""Bounds-checked reads from a file whose offsets and lengths are untrusted."""

from struct import Struct
from typing import IO, Any

_MAX_READ_BYTES = 1 << 28  # The largest known table, libtorch's symbol names, is 3% of this.


class CorruptFileError(Exception):
    """A file violates its format. The message is appended to the file's name in an error."""


class BoundedReader:
    """A byte range of a file, read on demand: only the tables of a 1 GB library use memory."""

    def __init__(self, file: IO[bytes], start: int = 0, size: int | None = None) -> None:
        self._file, self._start = file, start
        self.size = file.seek(0, 2) if size is None else size

    def get_slice(self, offset: int, size: int, description: str) -> BoundedReader:
        self._check_bounds(offset, size, description)
        return BoundedReader(self._file, self._start + offset, size)

    def read_bytes(self, offset: int, size: int, description: str) -> bytes:
        self._check_bounds(offset, size, description)
        if size > _MAX_READ_BYTES:
            raise CorruptFileError(
                f"{description} has {size:,} bytes, and the limit is {_MAX_READ_BYTES:,}"
            )
        self._file.seek(self._start + offset)
        return self._file.read(size)

    def read_up_to(self, offset: int, size: int) -> bytes:
        """Return at most `size` bytes from `offset`, and fewer at the end of the range."""
        return (
            self.read_bytes(offset, min(size, self.size - offset), "")
            if offset < self.size
            else b""
        )

    def unpack_struct(self, layout: Struct, offset: int, description: str) -> tuple[Any, ...]:
        return layout.unpack(self.read_bytes(offset, layout.size, description))

    def unpack_table(
        self, layout: Struct, offset: int, count: int, description: str
    ) -> list[tuple[Any, ...]]:
        return list(layout.iter_unpack(self.read_bytes(offset, layout.size * count, description)))

    def skip_padding(self, offset: int) -> int:
        """Return the offset of the first non-zero byte from `offset`, or the reader's size."""
        chunk_size = 64
        while chunk := self.read_up_to(offset, chunk_size):
            if remainder := chunk.lstrip(b"\0"):
                return offset + len(chunk) - len(remainder)
            offset, chunk_size = offset + len(chunk), min(chunk_size * 16, 1 << 20)
        return self.size

    def _check_bounds(self, offset: int, size: int, description: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise CorruptFileError(
                f"{description} is out of bounds "
                f"(offset {offset:,}, size {size:,}, {self.size:,} bytes available)"
            )
