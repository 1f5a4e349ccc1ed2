"""Decompress the sections, archive members and streams of a file, so that they can be searched."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO

from manybuild.binary import ar, archive_reader, elf
from manybuild.binary.archive_reader import CHUNK_BYTES, DecompressionLimit
from manybuild.binary.bounded_reader import BoundedReader


def is_container(head: bytes) -> bool:
    """Return whether `iterate_streams` reads a file that starts with `head`."""
    return (
        head.startswith((elf.MAGIC, ar.MAGIC))
        or archive_reader.is_zip(head)
        or archive_reader.is_tar(head)
    )


def iterate_streams(file: IO[bytes]) -> Iterator[Iterator[bytes]]:
    """Yield the chunks of each compressed section, archive member or stream in `file`."""
    reader = BoundedReader(file)
    head, limit = reader.read_up_to(0, 8), DecompressionLimit(reader.size)
    file.seek(0)
    if head.startswith(elf.MAGIC):
        for section in elf.ElfFile(reader).list_compressed_sections():
            yield _decompress_section(b"".join(_read_chunks(section)))
    elif head == ar.MAGIC:
        yield from (_read_chunks(member) for _, member in ar.iterate_members(reader))
    elif archive_reader.is_zip(head):
        with zipfile.ZipFile(file) as archive:
            for entry in archive_reader.list_zip_entries(archive, limit):
                yield entry.read_chunks()
    elif (stream := archive_reader.open_decompressed(file)) is not file:
        yield iter(partial(stream.read, CHUNK_BYTES), b"")
    else:
        yield from (
            entry.read_chunks() for entry in archive_reader.iterate_tar_entries(file, limit)
        )


def _read_chunks(reader: BoundedReader) -> Iterator[bytes]:
    return (reader.read_up_to(offset, CHUNK_BYTES) for offset in range(0, reader.size, CHUNK_BYTES))


def _decompress_section(content: bytes) -> Iterator[bytes]:
    """Yield the chunks of `content`, which is a zstd frame or a zlib stream."""
    file = io.BytesIO(content)
    if (stream := archive_reader.open_decompressed(file)) is file:
        yield zlib.decompress(content)
    else:
        yield from iter(partial(stream.read, CHUNK_BYTES), b"")
