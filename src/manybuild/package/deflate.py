"""Parallel deflate compression, whose output does not depend on the thread count.

The threaded writers of isal and zlib-ng are not used: neither can write a zip member, zlib-ng's
output depends on the thread count, and isal's is about 9% larger than zlib's for a shared library.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Buffer
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

_CHUNK_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 15  # Deflate's maximum back-reference distance.
_GZIP_HEADER = bytes.fromhex("1f8b 08 00 00000000 00 ff")  # No file name, timestamp or OS.
# The Python versions whose zipfile is known to store a member's compressor in `_compressor`.
_PATCHABLE_ZIPFILE_VERSIONS = {(3, 15)}


class ParallelDeflater:
    """A replacement for a `zlib.compressobj` of a raw stream.

    Each chunk is compressed independently, with the end of the previous one as its dictionary, and
    ends on a byte boundary. So the concatenated results are one valid deflate stream.
    """

    def __init__(self, thread_count: int) -> None:
        self._executor, self._max_pending_count = ThreadPoolExecutor(thread_count), 2 * thread_count
        self._buffer, self._window = bytearray(), b""
        self._pending_futures: deque[Future[bytes]] = deque()

    def compress(self, data: Buffer) -> bytes:
        self._buffer += memoryview(data)
        compressed_chunks = []
        while len(self._buffer) > _CHUNK_BYTES:
            chunk = bytes(self._buffer[:_CHUNK_BYTES])
            del self._buffer[:_CHUNK_BYTES]
            self._pending_futures.append(
                self._executor.submit(_deflate_chunk, chunk, self._window, zlib.Z_SYNC_FLUSH)
            )
            self._window = chunk[-_WINDOW_BYTES:]
            if len(self._pending_futures) > self._max_pending_count:
                compressed_chunks.append(self._pending_futures.popleft().result())
        return b"".join(compressed_chunks)

    def flush(self) -> bytes:
        final_chunk = _deflate_chunk(bytes(self._buffer), self._window, zlib.Z_FINISH)
        self._executor.shutdown()
        return b"".join([*(future.result() for future in self._pending_futures), final_chunk])


class ParallelGzipWriter(io.BufferedIOBase):
    """A stream that writes one gzip member (RFC 1952) to `file`. Closing it leaves `file` open."""

    def __init__(self, file: IO[bytes], thread_count: int) -> None:
        self._file, self._deflater = file, ParallelDeflater(thread_count)
        self._crc = self._size = 0
        file.write(_GZIP_HEADER)

    def write(self, data: Buffer, /) -> int:
        byte_count = memoryview(data).nbytes
        self._crc = zlib.crc32(data, self._crc)
        self._size += byte_count
        self._file.write(self._deflater.compress(data))
        return byte_count

    def close(self) -> None:
        if not self.closed:
            super().close()
            trailer = struct.pack("<II", self._crc, self._size & 0xFFFFFFFF)
            self._file.write(self._deflater.flush() + trailer)


def open_zip_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, thread_count: int
) -> IO[bytes]:
    """Open `member` for writing. A `thread_count` of 0 disables compression.

    zipfile has no public API for a custom compressor, so an unknown version compresses serially.
    """
    member.compress_type = zipfile.ZIP_DEFLATED if thread_count else zipfile.ZIP_STORED
    stream = archive.open(member, "w")
    if thread_count and sys.version_info[:2] in _PATCHABLE_ZIPFILE_VERSIONS:
        vars(stream)["_compressor"] = ParallelDeflater(thread_count)
    return stream


def _deflate_chunk(chunk: bytes, window: bytes, flush_mode: int) -> bytes:
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=window)
    return compressor.compress(chunk) + compressor.flush(flush_mode)
