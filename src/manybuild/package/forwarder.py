"""Write the shared library that replaces a symlink in a wheel, which cannot contain symlinks.

A copy would be loaded as a second instance, with its own global variables. A forwarder has no
code, and its program headers and section headers describe different contents:

- The dynamic loader reads the program headers. They describe a library that depends on the target
  and, having no hash table, defines no symbol. `dlsym` searches dependencies, so it resolves the
  target's symbols.
  DT_NEEDED is a path from $ORIGIN: a bare name would match any loaded library with that SONAME.
- A linker reads the section headers. They list the target's SONAME and symbols, so its output
  depends on the target directly.
"""

import os
import struct
from pathlib import Path
from typing import NamedTuple

from manybuild.binary import elf
from manybuild.binary.bounded_reader import BoundedReader

_IDENTIFICATION = b"\x7fELF\x02\x01"  # ELFCLASS64, ELFDATA2LSB
_FILE_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_PROGRAM_HEADER = struct.Struct("<IIQQQQQQ")
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_ENTRY = struct.Struct("<QQ")
_VERSION_INDEX = struct.Struct("<H")
_SEGMENT_COUNT = 3
_MAX_PAGE_SIZE = 0x10000
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_PF_READ_WRITE = 6
_SHT_PROGBITS, _SHT_DYNAMIC, _SHT_NOBITS, _SHT_DYNSYM = 1, 6, 8, 11
_SHN_ABS, _STT_TLS = 0xFFF1, 6
_SHT_GNU_VERDEF, _SHT_GNU_VERNEED, _SHT_GNU_VERSYM = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
_SHF_ALLOC, _SHF_WRITE_ALLOC_EXECINSTR_TLS = 0x2, 0x407
_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 1, 5, 6, 10, 11
_DT_SONAME = 14
_DT_VERSYM, _DT_VERDEF, _DT_VERDEFNUM = 0x6FFFFFF0, 0x6FFFFFFC, 0x6FFFFFFD


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def supports_forwarder(target: Path) -> bool:
    """Whether `target` is a 64-bit little-endian library that a linker can read."""

    def has_tables(file: elf.ElfFile) -> bool:
        is_elf64 = file.reader.read_up_to(0, len(_IDENTIFICATION)) == _IDENTIFICATION
        return is_elf64 and {".dynsym", ".dynamic"} <= set(file.section_names)

    return bool(elf.read_property(target, has_tables))


def write_forwarder(path: Path, target: Path) -> None:
    """Replace `path` with a forwarder to `target`, which must pass `supports_forwarder`."""
    needed_path = f"$ORIGIN/{os.path.relpath(target, path.parent)}"
    with target.open("rb") as file:
        content = _create_image(BoundedReader(file), needed_path)
    path.unlink()
    path.write_bytes(content)
    path.chmod(target.stat().st_mode)


def _create_image(target: BoundedReader, needed_path: str) -> bytes:
    header = list(target.unpack_struct(_FILE_HEADER, 0, "the ELF header"))
    section_table_offset, section_count, names_index = header[6], header[12], header[13]
    rows = target.unpack_table(
        _SECTION_HEADER, section_table_offset, section_count, "the section table"
    )
    sections = [_Section(*row) for row in rows]
    indexes = {section.type: index for index, section in enumerate(sections)}
    strings_index, target_file = sections[indexes[_SHT_DYNSYM]].link, elf.ElfFile(target)

    # The content of each section that the forwarder retains, by index.
    retained_types = (_SHT_DYNSYM, _SHT_GNU_VERSYM, _SHT_GNU_VERDEF)
    contents = {
        index: target.read_bytes(section.offset, section.size, "a section")
        for index, section in enumerate(sections)
        if section.type in retained_types
        or index in (strings_index, names_index)
        or target_file.section_names[index] == ".comment"
    }
    # The sections without content move to addresses above the file, or strip would rearrange it.
    max_file_size = sum(map(len, contents.values())) + _MAX_PAGE_SIZE
    address_shift = max_file_size + -max_file_size % _MAX_PAGE_SIZE
    _retain_exported_symbols(contents, indexes, address_shift)
    sections[indexes[_SHT_DYNSYM]] = sections[indexes[_SHT_DYNSYM]]._replace(info=1)

    def add_string(text: str) -> int:
        offset = len(contents[strings_index])
        contents[strings_index] += os.fsencode(text) + b"\0"
        return offset

    loader_tags = {_DT_NEEDED: add_string(needed_path)}
    soname = target_file.read_dynamic_section().soname or os.path.basename(needed_path)
    contents[indexes[_SHT_DYNAMIC]] = _pack_dynamic_table({_DT_SONAME: add_string(soname)})

    image = bytearray(_FILE_HEADER.size + _SEGMENT_COUNT * _PROGRAM_HEADER.size)
    sections[1:] = [
        _append_section(image, section, contents.get(index), address_shift)
        for index, section in enumerate(sections[1:], 1)
    ]
    loader_tags |= {
        _DT_STRTAB: sections[strings_index].offset,
        _DT_STRSZ: sections[strings_index].size,
        _DT_SYMTAB: sections[indexes[_SHT_DYNSYM]].offset,
        _DT_SYMENT: _SYMBOL.size,
    }
    if _SHT_GNU_VERDEF in indexes:  # For binaries that list the forwarder in DT_NEEDED.
        definitions = sections[indexes[_SHT_GNU_VERDEF]]
        loader_tags |= {_DT_VERDEF: definitions.offset, _DT_VERDEFNUM: definitions.info}
        loader_tags[_DT_VERSYM] = sections[indexes[_SHT_GNU_VERSYM]].offset
    # strip retains PT_DYNAMIC only if it has a section named .dynamic. Linkers use the first one.
    dynamic = sections[indexes[_SHT_DYNAMIC]]._replace(type=_SHT_PROGBITS, link=0)
    dynamic = _append_section(image, dynamic, _pack_dynamic_table(loader_tags), address_shift)
    sections.append(dynamic)
    program_headers = [
        _pack_segment(_PT_LOAD, 0, len(image), _MAX_PAGE_SIZE),
        _pack_segment(_PT_DYNAMIC, dynamic.offset, dynamic.size, 8),
        _pack_segment(_PT_GNU_STACK, 0, 0, 16),
    ]
    section_table = b"".join(_SECTION_HEADER.pack(*section) for section in sections)
    header[4:7] = 0, _FILE_HEADER.size, _append_aligned(image, section_table)  # entry, phoff, shoff
    header[10], header[12] = _SEGMENT_COUNT, len(sections)
    headers = b"".join([_FILE_HEADER.pack(*header), *program_headers])
    image[: len(headers)] = headers
    return bytes(image)


def _retain_exported_symbols(
    contents: dict[int, bytes], indexes: dict[int, int], address_shift: int
) -> None:
    """Remove undefined and local symbols from .dynsym, and their entries from .gnu.version."""
    symbols = {0: bytes(_SYMBOL.size)}
    rows = _SYMBOL.iter_unpack(contents[indexes[_SHT_DYNSYM]])
    for index, (name, info, other, section, value, size) in enumerate(rows):
        if section and info >> 4:
            is_address = section != _SHN_ABS and info & 0xF != _STT_TLS
            new_value = value + address_shift if is_address else value
            symbols[index] = _SYMBOL.pack(name, info, other, section, new_value, size)
    contents[indexes[_SHT_DYNSYM]] = b"".join(symbols.values())
    if _SHT_GNU_VERSYM in indexes:
        versions = list(_VERSION_INDEX.iter_unpack(contents[indexes[_SHT_GNU_VERSYM]]))
        entries = (_VERSION_INDEX.pack(*versions[index]) for index in symbols)
        contents[indexes[_SHT_GNU_VERSYM]] = b"".join(entries)


def _append_section(
    image: bytearray, section: _Section, content: bytes | None, address_shift: int
) -> _Section:
    """Append `content` to `image`, and return the updated header `section`.

    If `content` is None, only the header is retained, because symbols refer to it by index.
    """
    if content is None:
        flags = section.flags & _SHF_WRITE_ALLOC_EXECINSTR_TLS
        address = section.address + address_shift if flags & _SHF_ALLOC else 0
        # auditwheel finds .gnu.version_r by its name, and crashes if it has another type.
        name = 0 if section.type == _SHT_GNU_VERNEED else section.name
        return section._replace(
            name=name, type=_SHT_NOBITS, flags=flags, address=address, offset=0, link=0, info=0
        )
    offset = _append_aligned(image, content)
    address = offset if section.flags & _SHF_ALLOC else 0
    return section._replace(address=address, offset=offset, size=len(content))


def _append_aligned(image: bytearray, content: bytes) -> int:
    image += bytes(-len(image) % 8)
    offset = len(image)
    image += content
    return offset


def _pack_dynamic_table(tags: dict[int, int]) -> bytes:
    return b"".join(_DYNAMIC_ENTRY.pack(*entry) for entry in (*tags.items(), (0, 0)))


def _pack_segment(kind: int, offset: int, size: int, alignment: int) -> bytes:
    return _PROGRAM_HEADER.pack(kind, _PF_READ_WRITE, offset, offset, offset, size, size, alignment)
