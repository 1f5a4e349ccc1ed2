"""Stream the members of zip, tar and conda archives. No member is extracted to its path."""

import bz2
import copy
import gzip
import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Self

import zstandard
from isal import isal_zlib
from msgspec import Struct

from manybuild.binary.bounded_reader import CorruptFileError

CHUNK_BYTES = 1 << 20
_ISAL_ERROR: Any = isal_zlib.error  # The type stubs declare this class as an instance.
# The exceptions that the libraries raise for corrupted input.
ARCHIVE_ERRORS: tuple[type[Exception], ...] = (
    *(CorruptFileError, zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, lzma.LZMAError),
    *(zlib.error, _ISAL_ERROR, zstandard.ZstdError, EOFError, NotImplementedError),
    # bz2 raises a plain OSError. A seek to an invalid offset raises any of these.
    *(OSError, ValueError, OverflowError, RecursionError),
)
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: zstandard.ZstdDecompressor().stream_reader(
        file, read_across_frames=True
    ),
}
_MAX_SYMLINK_BYTES = 4096
_MAX_TAR_HEADER_BYTES = 1 << 20


class ArchiveEntry(Struct, frozen=True, kw_only=True):
    path: str
    size: int
    # Set only for archives that compress each member separately.
    compressed_size: int | None = None
    link_target: str | None = None  # The member that a symlink or hard link refers to.
    read_chunks: Callable[[], Iterator[bytes]] = lambda: iter(())


class DecompressionLimit:
    """A limit on an archive's decompressed size, against decompression bombs.

    Libraries with a large share of GPU code compress about tenfold at most.
    """

    def __init__(self, archive_size: int) -> None:
        self._max_bytes, self._used_bytes = (1 << 28) + 100 * archive_size, 0

    def consume_bytes(self, byte_count: int) -> None:
        self._used_bytes += byte_count
        if byte_count < 0 or self._used_bytes > self._max_bytes:
            raise CorruptFileError(f"decompressed size exceeds {self._max_bytes:,} bytes")


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6"))


def is_tar(head: bytes) -> bool:
    return head.startswith(tuple(_DECOMPRESSORS)) or head[257:262] == b"ustar"


def list_zip_entries(archive: zipfile.ZipFile, limit: DecompressionLimit) -> list[ArchiveEntry]:
    """Return the entries of `archive`, which can be read in any order and from several threads."""
    members = archive.infolist()
    if len({i.header_offset for i in members}) < len({i.filename for i in members}):
        raise CorruptFileError("two zip members have the same header offset")
    entries = []
    for info in members:
        path = _normalize_member_path(info.filename)
        limit.consume_bytes(info.file_size + tarfile.BLOCKSIZE)
        if info.flag_bits & 1:
            raise CorruptFileError(f"{path} is encrypted")
        if info.header_offset < 0:
            raise CorruptFileError(f"{path} has a negative header offset ({info.header_offset})")
        read_chunks = partial(_read_zip_chunks, archive, info)
        if stat.S_ISLNK(info.external_attr >> 16) and info.file_size <= _MAX_SYMLINK_BYTES:
            target = b"".join(read_chunks()).decode(errors="replace")
            entries.append(
                ArchiveEntry(path=path, size=0, link_target=_resolve_symlink_target(path, target))
            )
        elif not info.filename.endswith("/"):
            size, compressed_size = info.file_size, info.compress_size
            entries.append(
                ArchiveEntry(
                    path=path, size=size, compressed_size=compressed_size, read_chunks=read_chunks
                )
            )
    return entries


def _read_zip_chunks(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the content of the member `info`, and verify its size and CRC.

    Decompression dominates the run time, and ISA-L is two to three times as fast as zlib.
    """
    if info.compress_type not in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
        # zipfile would decompress other methods with no limit on the output size of one read.
        raise CorruptFileError(
            f"{info.filename} uses compression method {info.compress_type} "
            "(expected deflate or stored)"
        )
    raw_info = copy.copy(info)
    raw_info.compress_type, raw_info.file_size = zipfile.ZIP_STORED, info.compress_size
    del raw_info.CRC  # The CRC covers the decompressed bytes.
    size = checksum = 0
    with archive.open(raw_info) as stream:
        chunks: Iterator[bytes] = iter(partial(stream.read, CHUNK_BYTES), b"")
        for chunk in _inflate_chunks(chunks) if info.compress_type else chunks:
            size, checksum = size + len(chunk), isal_zlib.crc32(chunk, checksum)
            if size > info.file_size:
                break
            yield chunk
    if (size, checksum) != (info.file_size, info.CRC):
        raise CorruptFileError(f"{info.filename} does not match its size and checksum")


def _inflate_chunks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    inflater = isal_zlib.decompressobj(-15)
    for pending in chunks:
        while not inflater.eof and (chunk := inflater.decompress(pending, 4 * CHUNK_BYTES)):
            yield chunk
            pending = inflater.unconsumed_tail


class _StrictTarInfo(tarfile.TarInfo):
    """A tar header that rejects corrupted and oversized input.

    tarfile treats a corrupted header as the end of the archive, and reads oversized headers into
    memory.
    """

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise CorruptFileError(f"invalid tar stream: {error}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses.
        if not self.isreg() and self.size > _MAX_TAR_HEADER_BYTES:
            raise CorruptFileError(
                f"the tar header of {self.name} exceeds {_MAX_TAR_HEADER_BYTES:,} bytes"
            )
        return super()._proc_member(archive)  # type: ignore[misc]


def open_decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a stream of the decompressed content of `file`, or `file` if it is not compressed."""
    head = file.read(8)
    file.seek(0)
    return next(
        (opener(file) for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), file
    )


def iterate_tar_entries(file: IO[bytes], limit: DecompressionLimit) -> Iterator[ArchiveEntry]:
    """Yield the entries of the tar archive `file`. Each must be read before the next."""
    stream = open_decompressed(file)
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictTarInfo, bufsize=1 << 16) as tar:
        for info in tar:
            path = _normalize_member_path(info.name)
            limit.consume_bytes(info.size + tarfile.BLOCKSIZE + info.offset_data - info.offset)
            if info.issym():
                yield ArchiveEntry(
                    path=path, size=0, link_target=_resolve_symlink_target(path, info.linkname)
                )
            elif info.islnk():
                yield ArchiveEntry(
                    path=path, size=0, link_target=_normalize_member_path(info.linkname)
                )
            elif info.isreg():
                yield ArchiveEntry(
                    path=path, size=info.size, read_chunks=partial(_read_tar_chunks, tar, info)
                )
    while trailing_data := stream.read(CHUNK_BYTES):  # The checksum is at the end.
        limit.consume_bytes(len(trailing_data))


def _read_tar_chunks(tar: tarfile.TarFile, info: tarfile.TarInfo) -> Iterator[bytes]:
    stream = tar.extractfile(info)
    assert stream
    return iter(partial(stream.read, CHUNK_BYTES), b"")


def _normalize_member_path(name: str) -> str:
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or (len(parts) > 1 and (not parts[0] or parts[0].endswith(":"))):
        raise CorruptFileError(f"the path {name!r} is outside the archive root")
    return posixpath.normpath(name).encode(errors="replace").decode()


def _resolve_symlink_target(path: str, target: str) -> str:
    member = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    if member.partition("/")[0] in ("", ".."):
        raise CorruptFileError(f"symlink {path} points outside the archive root, to {target!r}")
    return member.encode(errors="replace").decode()
