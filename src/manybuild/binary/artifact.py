"""Read the contents of a wheel, conda package, archive or binary, without executing its code."""

import errno
import hashlib
import io
import itertools
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from msgspec import Struct, field, structs

from manybuild.binary import archive_reader, binary_info, gpu_code, manylinux
from manybuild.binary.archive_reader import ArchiveEntry, DecompressionLimit
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.binary.binary_info import BinaryInfo
from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError
from manybuild.errors import ManybuildError, UsageError, create_diagnosed_error

SBOM_PATH = "sboms/manybuild.cdx.json"
_METADATA_PATH = re.compile(
    r"[^/]+\.dist-info/(METADATA|WHEEL|RECORD)|info/(index|paths)\.json|[^/]+/PKG-INFO"
    rf"|([^/]+\.dist-info|info|[^/]+/share/[^/]+)/{re.escape(SBOM_PATH)}"
)
_LIBRARY_LOAD_CALL = re.compile(rb"CDLL\(|LoadLibrary\(|load_library\(|dlopen\(|RTLD_GLOBAL")
# A larger binary is spooled to a temporary file, because its tables are at both ends.
_MAX_IN_MEMORY_BYTES = 1 << 24
_MAX_METADATA_BYTES = 1 << 26
_THREAD_COUNT = min(4, os.cpu_count() or 1)


class ArchiveMember(Struct, frozen=True, kw_only=True):
    path: str
    size: int
    # Set only for archives that compress each member separately.
    compressed_size: int | None = field(name="stored", default=None)
    # The member that a symlink or hard link refers to.
    link_target: str | None = field(name="link", default=None)
    sha256: str | None = None  # In hexadecimal. None unless requested.
    # Whether the member is Python code that loads shared libraries, as with ctypes.
    loads_libraries: bool = False


class Artifact(Struct, frozen=True, kw_only=True, dict=True):
    path: Path
    kind: ArtifactKind
    size: int
    members: tuple[ArchiveMember, ...]  # Files and links, in the archive's order.
    binaries: tuple[BinaryInfo, ...]
    metadata: dict[str, bytes]  # METADATA, WHEEL, RECORD, index.json, paths.json and the SBOM.

    @property
    def gpu_archs(self) -> list[str]:
        return gpu_code.sort_gpu_archs(
            gpu_arch for binary in self.binaries for gpu_arch in binary.gpu_archs
        )

    @cached_property
    def file_names(self) -> frozenset[str]:
        return frozenset(member.path.rpartition("/")[2] for member in self.members)

    def get_system_symbol_versions(self, binary: BinaryInfo) -> set[str]:
        """Return the symbol versions, such as GLIBC_2.17, that `binary` requires of the system."""
        versions = binary.symbol_versions.items()
        return manylinux.filter_system_versions(
            {n: v for n, v in versions if n not in self.file_names}
        )


class _ParsedMember(Struct, frozen=True):
    member: ArchiveMember
    binary: BinaryInfo | None = None
    metadata: bytes | None = None


def read_artifact(
    path: Path, *, with_symbols: bool = False, with_digests: bool = False, max_code_bytes: int = 0
) -> Artifact:
    """Parse the artifact at `path`.

    `with_symbols` populates `BinaryInfo.symbols` and `ArchiveMember.loads_libraries`, and
    `with_digests` populates `ArchiveMember.sha256`. `BinaryInfo.instruction_sets` is populated for
    each binary with at most `max_code_bytes` of code.
    """
    read_binary = partial(_read_binary, with_symbols=with_symbols, max_code_bytes=max_code_bytes)
    read_entry = partial(
        _read_entry, read_binary=read_binary, with_symbols=with_symbols, with_digests=with_digests
    )
    if not path.is_file():
        raise UsageError(f"{path} is not a file")
    size, kind = path.stat().st_size, ArtifactKind.from_extension(path.name)
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(0)
        try:
            if binary_info.is_binary(path.name, head) and kind == ArtifactKind.ARCHIVE:
                binary = read_binary(path.name, BoundedReader(file))
                kind = ArtifactKind.BINARY
                parsed_members = [_ParsedMember(ArchiveMember(path=path.name, size=size), binary)]
            elif archive_reader.is_zip(head) or archive_reader.is_tar(head):
                parsed_members = list(
                    _read_members(file, kind, DecompressionLimit(size), read_entry)
                )
            else:
                raise _make_unreadable_error(
                    path, "is not a wheel, conda package, archive or ELF binary"
                )
        except archive_reader.ARCHIVE_ERRORS as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise _make_unreadable_error(
                path, f"is corrupted: {str(error) or 'unexpected end of file'}"
            ) from None
    metadata = {
        parsed.member.path: parsed.metadata
        for parsed in parsed_members
        if parsed.metadata is not None
    }
    if kind == ArtifactKind.ARCHIVE and f"{path.name.removesuffix('.tar.gz')}/PKG-INFO" in metadata:
        kind = ArtifactKind.SDIST
    if kind == ArtifactKind.ARCHIVE and "info/index.json" in metadata:
        kind = ArtifactKind.CONDA
    return Artifact(
        path=path,
        kind=kind,
        size=size,
        members=tuple(parsed.member for parsed in parsed_members),
        binaries=tuple(parsed.binary for parsed in parsed_members if parsed.binary),
        metadata=metadata,
    )


def _make_unreadable_error(path: Path, problem: str) -> ManybuildError:
    fix = "Download the artifact again or rebuild it. Do not install this copy."
    return create_diagnosed_error("artifact-unreadable", f"{path.name} {problem}", fix)


def iterate_entries(path: Path) -> Iterator[ArchiveEntry]:
    """Yield the members of the artifact at `path`. Each must be read before the next."""
    with path.open("rb") as file:
        yield from _iterate_entries(
            file, ArtifactKind.from_extension(path.name), DecompressionLimit(path.stat().st_size)
        )


def _is_zip(file: IO[bytes]) -> bool:
    head = file.read(4)
    file.seek(0)
    return archive_reader.is_zip(head)


def _iterate_entries(
    file: IO[bytes], kind: ArtifactKind, limit: DecompressionLimit
) -> Iterator[ArchiveEntry]:
    if not _is_zip(file):
        yield from archive_reader.iterate_tar_entries(file, limit)
        return
    with zipfile.ZipFile(file) as archive:
        entries = archive_reader.list_zip_entries(archive, limit)
        if kind != ArtifactKind.CONDA:
            yield from entries
            return
        # A zip of two tar archives: the metadata and the payload.
        tar_names = [name for name in archive.namelist() if name.endswith(".tar.zst")]
        if sorted(name.partition("-")[0] for name in tar_names) != ["info", "pkg"]:
            raise CorruptFileError("expected one info-*.tar.zst and one pkg-*.tar.zst member")
        for name in tar_names:
            with archive.open(name) as tar_stream:
                yield from archive_reader.iterate_tar_entries(tar_stream, limit)


def _read_members(
    file: IO[bytes],
    kind: ArtifactKind,
    limit: DecompressionLimit,
    read_entry: Callable[[ArchiveEntry], _ParsedMember],
) -> Iterator[_ParsedMember]:
    if kind == ArtifactKind.CONDA or not _is_zip(file):
        yield from map(read_entry, _iterate_entries(file, kind, limit))
        return
    with zipfile.ZipFile(file) as archive:
        entries = archive_reader.list_zip_entries(archive, limit)
        # Decompression releases the GIL. Small members would only contend for it.
        large_entries = sorted(
            (e for e in entries if e.size > archive_reader.CHUNK_BYTES), key=lambda e: -e.size
        )
        executor = ThreadPoolExecutor(_THREAD_COUNT)
        try:
            futures = {id(entry): executor.submit(read_entry, entry) for entry in large_entries}
            small_results = {
                id(entry): read_entry(entry) for entry in entries if id(entry) not in futures
            }
            yield from (
                small_results.get(id(entry)) or futures[id(entry)].result() for entry in entries
            )
        finally:
            executor.shutdown(cancel_futures=True)


def _read_binary(
    path: str, reader: BoundedReader, *, with_symbols: bool, max_code_bytes: int
) -> BinaryInfo | None:
    binary = binary_info.read_binary(path, reader, with_symbols=with_symbols)
    if not (binary and max_code_bytes and binary.arch == "x86_64"):
        return binary
    instruction_sets = binary_info.read_instruction_sets(reader, max_code_bytes)
    return structs.replace(binary, instruction_sets=instruction_sets)


def _read_entry(
    entry: ArchiveEntry,
    *,
    read_binary: Callable[[str, BoundedReader], BinaryInfo | None],
    with_symbols: bool,
    with_digests: bool,
) -> _ParsedMember:
    chunks = entry.read_chunks()
    head = next(chunks, b"")
    is_binary = binary_info.is_binary(entry.path, head)
    is_metadata = _METADATA_PATH.fullmatch(entry.path)
    if is_metadata and entry.size > _MAX_METADATA_BYTES:
        raise CorruptFileError(f"{entry.path} exceeds {_MAX_METADATA_BYTES:,} bytes")
    digest, binary, metadata = hashlib.sha256(), None, None
    use_temporary_file = is_binary and entry.size > _MAX_IN_MEMORY_BYTES
    with tempfile.TemporaryFile() if use_temporary_file else io.BytesIO() as buffer:
        for chunk in itertools.chain([head], chunks):
            if with_digests:
                digest.update(chunk)
            if is_binary or is_metadata:
                buffer.write(chunk)
        if is_metadata:
            buffer.seek(0)
            metadata = buffer.read()
        elif is_binary:
            try:
                binary = read_binary(entry.path, BoundedReader(buffer))
            except CorruptFileError as error:
                raise CorruptFileError(f"in {entry.path}, {error}") from None
    is_source = with_symbols and entry.path.endswith(".py")
    member = ArchiveMember(
        path=entry.path,
        size=entry.size,
        compressed_size=entry.compressed_size,
        link_target=entry.link_target,
        sha256=digest.hexdigest() if with_digests and entry.link_target is None else None,
        loads_libraries=bool(is_source and _LIBRARY_LOAD_CALL.search(head)),
    )
    return _ParsedMember(member, binary, metadata)
