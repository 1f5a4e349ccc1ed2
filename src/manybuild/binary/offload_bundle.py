"""Parse AMD GPU code: clang offload bundles, plain or compressed, and bare code objects."""

import io
import re
import zlib
from struct import Struct as Layout

lazy import zstandard

from manybuild.binary import elf
from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError
from manybuild.binary.gpu_code import GpuCodeStats

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"
SECTIONS = (".hip_fatbin",)

_BUNDLE_HEADER = Layout("<24xQ")
_ENTRY_HEADER = Layout("<QQQ")  # offset, size, the length of the id that follows
_COMPRESSED_HEADER = Layout("<4xHH")  # version, method
# By version: the total bundle size (absent in version 1), the uncompressed size and a hash.
_COMPRESSED_SIZES = {1: Layout("<12x"), 2: Layout("<I12x"), 3: Layout("<Q16x")}
_METHOD_ZLIB = 0
_MAX_HEADER_BYTES = 1 << 16
_GPU_ARCH = re.compile(rb"amdhsa-+(gfx[0-9a-f]+(?:(?:-\d+)?-generic)?|amdgcnspirv)")


def read_bundles(reader: BoundedReader, gpu_stats: GpuCodeStats) -> None:
    """Add the code sizes of the offload bundles in `reader` to `gpu_stats`.

    The linker concatenates the bundles of all source files.
    """
    position = reader.skip_padding(0)
    while position < reader.size:
        remainder = reader.get_slice(position, reader.size - position, "a bundle")
        if remainder.read_up_to(0, 4) == COMPRESSED_MAGIC:
            length, header = _open_compressed_bundle(remainder)
            entries, uncompressed_length = _parse_entries(header)
        else:
            entries, length = _parse_entries(remainder)
            uncompressed_length = remainder.get_slice(0, length, "a bundle").size
        for gpu_arch, size in entries:
            # All architectures are compressed together.
            gpu_stats.sizes[gpu_arch] += size * length // uncompressed_length
        position = reader.skip_padding(position + length)


def read_code_object(code_object: elf.ElfFile, gpu_stats: GpuCodeStats) -> None:
    for name, section in code_object.find_sections(".note"):
        # Megabytes of kernel metadata can precede the architecture's name.
        if match := _GPU_ARCH.search(section.read_bytes(0, section.size, name)):
            gpu_stats.sizes[match[1].decode()] += code_object.reader.size
            return


def _parse_entries(bundle: BoundedReader) -> tuple[list[tuple[str, int]], int]:
    """Return the (GPU architecture, size) pairs of `bundle`, and its total length."""
    if bundle.read_up_to(0, len(MAGIC)) != MAGIC:
        raise CorruptFileError("an offload bundle has an invalid magic number")
    (entry_count,) = bundle.unpack_struct(_BUNDLE_HEADER, 0, "a bundle")
    position, end, entries = _BUNDLE_HEADER.size, 0, []
    for _ in range(entry_count):
        offset, size, id_length = bundle.unpack_struct(_ENTRY_HEADER, position, "a bundle's entry")
        if position + id_length > _MAX_HEADER_BYTES:
            raise CorruptFileError(f"an offload bundle header exceeds {_MAX_HEADER_BYTES:,} bytes")
        match = _GPU_ARCH.search(
            bundle.read_bytes(position + _ENTRY_HEADER.size, id_length, "a bundle's entry")
        )
        if match and size:
            entries.append((match[1].decode(), size))
        position, end = position + _ENTRY_HEADER.size + id_length, max(end, offset + size)
    return entries, max(position, end)


def _open_compressed_bundle(bundle: BoundedReader) -> tuple[int, BoundedReader]:
    """Return the compressed length of `bundle`, and a reader of its decompressed header."""
    version, method = bundle.unpack_struct(_COMPRESSED_HEADER, 0, "a bundle")
    if version not in _COMPRESSED_SIZES:
        raise CorruptFileError(f"unsupported compressed offload bundle version {version}")
    sizes_layout = _COMPRESSED_SIZES[version]
    start = _COMPRESSED_HEADER.size + sizes_layout.size
    declared_sizes = bundle.unpack_struct(sizes_layout, _COMPRESSED_HEADER.size, "a bundle")
    length = declared_sizes[0] if declared_sizes else _find_next_compressed_bundle(bundle, start)
    compressed_data = bundle.get_slice(start, length - start, "a bundle").read_up_to(0, 1 << 18)
    try:
        if method == _METHOD_ZLIB:
            head = zlib.decompressobj().decompress(compressed_data, _MAX_HEADER_BYTES)
        else:
            decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(
                compressed_data
            )
            head = decompressor.read(_MAX_HEADER_BYTES)
    except zlib.error, zstandard.ZstdError:
        raise CorruptFileError("an offload bundle cannot be decompressed") from None
    return length, BoundedReader(io.BytesIO(head))


def _find_next_compressed_bundle(bundle: BoundedReader, position: int) -> int:
    """Return the end offset of a version 1 bundle, searching from `position`.

    Like LLVM's tools, it searches for the magic number of the next bundle.
    """
    marker, chunk_size = COMPRESSED_MAGIC + b"\1\0", 1 << 16
    while chunk := bundle.read_up_to(position, chunk_size + len(marker)):
        if marker in chunk:
            return position + chunk.index(marker)
        position += chunk_size
    return bundle.size
