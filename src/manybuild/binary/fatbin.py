"""Parse NVIDIA GPU code: fatbins, cubins and PTX.

NVIDIA does not document the fatbin format. Tests compare this parser's results with cuobjdump's.
"""

import io
import re
from struct import Struct as Layout

lazy import cramjam
lazy import zstandard

from manybuild.binary import elf
from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError
from manybuild.binary.gpu_code import GpuCodeStats

MAGIC = b"\x50\xed\x55\xba"
SECTIONS = (".nv_fatbin", "__nv_relfatbin")

_FATBIN_HEADER = Layout("<4s2xHQ")  # magic, the header's size, the entries' size
# kind, header size, payload size, compressed size, minor and major version, target, flags, and
# the size after decompression
_ENTRY_HEADER = Layout("<H2xIQI4xHHI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_ARCH_PREFIX_BY_KIND = {_PTX: "compute", _CUBIN: "sm", 8: "lto"}
_LZ4, _ZSTD, _ARCH_SPECIFIC, _FAMILY_SPECIFIC = 0x2000, 0x8000, 0x10_0000, 0x20_0000
_MAX_SAMPLE_BYTES = 1 << 26
_MAX_SAMPLE_COUNT = 16


def read_fatbins(reader: BoundedReader, gpu_stats: GpuCodeStats) -> None:
    """Add the code sizes and toolkit versions of the fatbins in `reader` to `gpu_stats`.

    The linker concatenates the fatbins of all source files.
    """
    samples: list[tuple[int, int, BoundedReader]] = []
    ptx_versions = set()
    offset = reader.skip_padding(0)
    while offset < reader.size:
        magic, header_size, size = reader.unpack_struct(_FATBIN_HEADER, offset, "a fatbin")
        if magic != MAGIC or header_size < _FATBIN_HEADER.size:
            raise CorruptFileError(f"invalid fatbin header at offset {offset:,}")
        entries, is_sampled = reader.get_slice(offset + header_size, size, "a fatbin"), False
        offset, entry_offset = reader.skip_padding(offset + header_size + size), 0
        while entry_offset < size:
            (
                kind,
                entry_header_size,
                payload_size,
                compressed_size,
                minor,
                major,
                capability,
                flags,
                uncompressed_size,
            ) = entries.unpack_struct(_ENTRY_HEADER, entry_offset, "a fatbin entry")
            if entry_header_size < _ENTRY_HEADER.size:
                raise CorruptFileError(
                    f"a fatbin entry's header has {entry_header_size} bytes "
                    f"(expected at least {_ENTRY_HEADER.size})"
                )
            compression = flags & (_LZ4 | _ZSTD)
            payload = entries.get_slice(
                entry_offset + entry_header_size, payload_size, "a fatbin entry"
            )
            entry_offset += entry_header_size + payload_size
            if kind in _ARCH_PREFIX_BY_KIND:
                suffix = "f" if flags & _FAMILY_SPECIFIC else "a" if flags & _ARCH_SPECIFIC else ""
                gpu_stats.sizes[f"{_ARCH_PREFIX_BY_KIND[kind]}_{capability}{suffix}"] += (
                    entry_header_size + payload_size
                )
            if kind == _PTX:
                ptx_versions.add((major, minor))
            elif kind == _CUBIN and not is_sampled:
                cubin_data = (
                    payload.get_slice(0, compressed_size, "a cubin") if compression else payload
                )
                samples.append(
                    (uncompressed_size if compression else payload_size, compression, cubin_data)
                )
                is_sampled = True
    # Only cubins record their toolkit version. Each static library's code is contiguous, so sample
    # evenly.
    samples = [sample for sample in samples if sample[0] <= _MAX_SAMPLE_BYTES]
    versions = set()
    step = len(samples) // _MAX_SAMPLE_COUNT + 1
    groups = [
        samples[start_index : start_index + step] for start_index in range(0, len(samples), step)
    ]
    if step > 1:  # The project's objects precede the static libraries that it links.
        groups.append(samples[:1])
    for group in groups:
        size, compression, cubin_data = min(group, key=lambda row: row[0])
        cubin = _decompress_cubin(cubin_data, compression, size)
        if cubin.read_up_to(0, 4) == elf.MAGIC:
            versions.add(_get_toolkit_version(file := elf.ElfFile(cubin)))
            gpu_stats.nvcc_versions.update(_find_nvcc_versions(_read_tool_note(file)))
    gpu_stats.cuda_versions |= (versions - {""}) or {
        _get_ptx_toolkit_version(*version) for version in ptx_versions
    }
    gpu_stats.cuda_versions.discard("")


def read_cubin(cubin: elf.ElfFile, gpu_stats: GpuCodeStats) -> None:
    """Add the size and toolkit version of `cubin` to `gpu_stats`.

    Version 8 of the cubin ABI moved the compute capability within the flags, and removed its suffix
    from them.
    """
    if cubin.reader.read_bytes(8, 1, "the ELF header")[0] >= 8:
        option = re.search(rb"-arch[ =]sm_\d+([af])", _read_tool_note(cubin))
        capability = f"{cubin.flags >> 8 & 0xFF}{option[1].decode() if option else ''}"
    else:
        capability = f"{cubin.flags & 0xFF}{'a' if cubin.flags & 0x800 else ''}"
    gpu_stats.sizes[f"sm_{capability}"] += cubin.reader.size
    gpu_stats.cuda_versions |= {_get_toolkit_version(cubin)} - {""}
    gpu_stats.nvcc_versions.update(_find_nvcc_versions(_read_tool_note(cubin)))


def read_ptx(reader: BoundedReader, gpu_stats: GpuCodeStats) -> None:
    head = reader.read_up_to(0, 1 << 14).decode("latin-1")
    if match := re.search(r"^\.target\s+sm_(\d{1,4}[af]?)", head, re.MULTILINE):
        gpu_stats.sizes[f"compute_{match[1]}"] += reader.size
        gpu_stats.cuda_versions.update(
            re.findall(r"compilation tools, release (\d\d\.\d\d?)", head)
        )


def _decompress_cubin(cubin_data: BoundedReader, method: int, size: int) -> BoundedReader:
    if not method:
        return cubin_data
    content = cubin_data.read_bytes(0, cubin_data.size, "a cubin")
    try:
        if method & _ZSTD:
            content = zstandard.ZstdDecompressor().stream_reader(content).read(size)
        else:
            content = bytes(cramjam.lz4.decompress_block(content, output_len=size))
    except zstandard.ZstdError, cramjam.DecompressionError:
        raise CorruptFileError("a cubin cannot be decompressed") from None
    return BoundedReader(io.BytesIO(content))


def _get_toolkit_version(cubin: elf.ElfFile) -> str:
    """Return the toolkit version from `cubin`'s ELF version (older cubins) or its note (newer)."""
    if 50 <= cubin.version < 1000:
        return f"{cubin.version // 10}.{cubin.version % 10}"
    release = re.search(rb"release (\d\d\.\d\d?)", _read_tool_note(cubin))
    return release[1].decode() if release else ""


def _find_nvcc_versions(note: bytes) -> list[str]:
    return re.findall(r"release [\d.]+, V(\d\d\.\d\d?\.\d{1,4})", note.decode("latin-1"))


def _read_tool_note(cubin: elf.ElfFile) -> bytes:
    """Return the note with the version and options of the tool that wrote `cubin`."""
    return b"".join(
        note.read_up_to(0, 4096) for _, note in cubin.find_sections(".note.nv.tkinfo")[:1]
    )


def _get_ptx_toolkit_version(major: int, minor: int) -> str:
    """Return the first toolkit version that emits this PTX version, per the PTX release notes."""
    if major < 7:
        return ""
    return f"{major + 4}.{minor + (major == 8 and minor >= 6)}"
