"""Parse an ELF file's headers, dynamic section and symbols, as the System V ABI specifies.

pyelftools creates an object for each symbol, which is too slow for libraries the size of torch's.
"""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from struct import Struct as Layout

from msgspec import Struct

from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError

MAGIC = b"\x7fELF"
ET_REL, ET_EXEC, ET_DYN = 1, 2, 3
EM_CUDA, EM_AMDGPU = 190, 224

# Wheel tag architectures, by machine, word size and byte order.
_ARCHS = {
    (3, 32, "<"): "i686",
    (21, 64, "<"): "ppc64le",
    (21, 64, ">"): "ppc64",
    (22, 64, ">"): "s390x",
    (40, 32, "<"): "armv7l",
    (62, 64, "<"): "x86_64",
    (183, 64, "<"): "aarch64",
    (243, 64, "<"): "riscv64",
    (258, 64, "<"): "loongarch64",
}
# Pad bytes skip unused fields, so both word sizes yield the same fields in the same order.
_LAYOUTS = {
    "header": ("16xHHI4xIII4xH2xHH", "16xHHI8xQQI4xH2xHH"),
    "segment_flags": ("I20xI4x", "II48x"),  # type, flags
    "segment": ("III4xI12x", "I4xQQ8xQ16x"),  # type, offset, address, size
    "section": ("II8xIII12x", "II16xQQI20x"),  # name, type, offset, size, link
    "section_flags": ("8xI28x", "8xQ48x"),
    "compression_header": ("12x", "24x"),
    "dynamic": ("II", "QQ"),
    "symbol": ("I8xBBH", "IBBH16x"),  # name, info, other, section
    "need": ("2xHIII",) * 2,  # count, file, first version, next
    "version": ("4xHHII",) * 2,  # flags, index, name, next
    "half": ("H",) * 2,
    "word": ("I",) * 2,
}
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP, _PT_GNU_STACK = 1, 2, 3, 0x6474E551
_PF_X = 1
_SHF_COMPRESSED = 0x800
_ZDEBUG_HEADER_BYTES = 12  # Of the older GNU format, whose sections are named .zdebug_*.
_SHT_SYMTAB, _SHT_NOBITS, _SHT_DYNSYM = 2, 8, 11
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB = 1, 4, 5, 6
_DT_STRSZ, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 10, 14, 15, 29
_DT_GNU_HASH, _DT_VERSYM, _DT_VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFE
_STB_WEAK = 2
_MAX_SYMBOL_VERSIONS = 0x7FFF


class DynamicSection(Struct, frozen=True, kw_only=True):
    soname: str | None
    needed: list[str]
    rpaths: list[str]
    uses_dt_rpath: bool  # Unlike DT_RUNPATH, DT_RPATH is inherited by the library's dependencies.


class Symbols(Struct, frozen=True, kw_only=True):
    exported: frozenset[str]
    # Non-weak undefined symbols, each mapped to the library that its symbol version specifies, or
    # "".
    imported: dict[str, str]


class _StringTable:
    """A string table that limits its total output: overlapping names could total gigabytes."""

    def __init__(self, content: bytes) -> None:
        self._text = content.decode("latin-1")
        self._remaining_bytes = 32 * len(content) + (1 << 20)

    def __getitem__(self, offset: int) -> str:
        end = self._text.find("\0", offset)
        self._remaining_bytes -= end - offset
        if end < 0 or self._remaining_bytes < 0:
            raise CorruptFileError(f"invalid string table entry at offset {offset:,}")
        name = self._text[offset:end]
        return name if name.isascii() else name.encode("latin-1").decode(errors="replace")


class ElfFile:
    def __init__(self, reader: BoundedReader) -> None:
        self.reader = reader
        elf_class, data_encoding = reader.read_bytes(4, 2, "the ELF header")
        if elf_class not in (1, 2) or data_encoding not in (1, 2):
            raise CorruptFileError(
                f"invalid ELF header: EI_CLASS={elf_class}, EI_DATA={data_encoding} "
                "(expected 1 or 2 for each)"
            )
        self._bits, self._byte_order = 32 * elf_class, "<>"[data_encoding - 1]
        header = reader.unpack_struct(self._get_layout("header"), 0, "the ELF header")
        self.type, self.machine, self.version = header[:3]
        segment_table_offset, self._section_table_offset, self.flags = header[3:6]
        self._section_count, self._name_table_index = header[7:]
        self._segment_table_offset = segment_table_offset
        self._segments = reader.unpack_table(
            self._get_layout("segment"), segment_table_offset, header[6], "a segment"
        )
        for kind, offset, _, size in self._segments:
            if kind == _PT_LOAD and size:
                reader.get_slice(offset, size, "a segment")

    @property
    def arch(self) -> str:
        return _ARCHS.get((self.machine, self._bits, self._byte_order), f"machine-{self.machine}")

    @property
    def has_interpreter(self) -> bool:
        return any(kind == _PT_INTERP for kind, *_ in self._segments)

    @property
    def has_executable_stack(self) -> bool | None:
        """Whether PT_GNU_STACK has the flag PF_X, or None if there is no such segment."""
        layout, count = self._get_layout("segment_flags"), len(self._segments)
        rows = self.reader.unpack_table(layout, self._segment_table_offset, count, "a segment")
        return next((bool(flags & _PF_X) for kind, flags in rows if kind == _PT_GNU_STACK), None)

    @property
    def image_size(self) -> int:
        """The offset after the last byte that a header, a segment or a section covers."""
        return max(
            self._get_layout("header").size,
            self._segment_table_offset + len(self._segments) * self._get_layout("segment").size,
            self._section_table_offset + len(self._sections) * self._get_layout("section").size,
            *(offset + size for _, offset, _, size in self._segments if size),
            *(s[2] + s[3] for s in self._sections if s[1] not in (0, _SHT_NOBITS)),
        )

    @cached_property
    def section_names(self) -> list[str]:
        """The names in section header table order. Empty if the sections have no names."""
        if not self._sections or not self._name_table_index:
            return []
        has_extended_index = self._name_table_index == 0xFFFF
        names = self._read_string_table(
            self._sections[0][4] if has_extended_index else self._name_table_index
        )
        return [names[name] if kind else "" for name, kind, *_ in self._sections]

    def find_sections(self, *requested_names: str) -> list[tuple[str, BoundedReader]]:
        """Return the name and a reader of each non-empty section in `requested_names`."""
        named_sections = zip(self.section_names, self._sections, strict=False)
        names = frozenset(requested_names)
        return [
            (name, self.reader.get_slice(offset, size, "a section"))
            for name, (_, kind, offset, size, _) in named_sections
            if kind not in (0, _SHT_NOBITS) and size and name in names
        ]

    def list_compressed_sections(self) -> list[BoundedReader]:
        """Return a reader for each compressed section, excluding its compression header."""
        layout, count = self._get_layout("section_flags"), len(self._sections)
        rows = self.reader.unpack_table(layout, self._section_table_offset, count, "a section")
        readers = []
        for name, (_, _, offset, size, _), (flags,) in zip(
            self.section_names, self._sections, rows, strict=False
        ):
            if flags & _SHF_COMPRESSED:
                header_size = self._get_layout("compression_header").size
            elif name.startswith(".zdebug"):
                header_size = _ZDEBUG_HEADER_BYTES
            else:
                continue
            readers.append(self.reader.get_slice(offset + header_size, size - header_size, name))
        return readers

    def read_dynamic_section(self) -> DynamicSection:
        def get_tag_string(tag: int) -> str:
            return (
                self._dynamic_strings[self._dynamic_tags[tag]] if tag in self._dynamic_tags else ""
            )

        rpath = get_tag_string(_DT_RUNPATH) or get_tag_string(_DT_RPATH)
        return DynamicSection(
            soname=get_tag_string(_DT_SONAME) or None,
            needed=[
                self._dynamic_strings[value]
                for tag, value in self._dynamic_entries
                if tag == _DT_NEEDED
            ],
            rpaths=rpath.split(":") if rpath else [],
            uses_dt_rpath=_DT_RUNPATH not in self._dynamic_tags,
        )

    def read_required_versions(self) -> dict[str, list[str]]:
        """Return the symbol versions that the file requires of each library."""
        versions: dict[str, list[str]] = {}
        for library, version in self._version_requirements.values():
            versions.setdefault(library, []).append(version)
        return versions

    def read_symbols(self) -> Symbols:
        """Return the externally visible symbols: dynamic ones, or an object file's global ones."""
        layout, description = self._get_layout("symbol"), "the symbol table"
        table = self._find_section_by_type(_SHT_SYMTAB if self.type == ET_REL else _SHT_DYNSYM)
        if self.type == ET_REL and table:
            offset, count = table[2], table[3] // layout.size
            strings = self._read_string_table(table[4])
        elif _DT_SYMTAB in self._dynamic_tags:
            offset, strings = self._get_tag_file_offset(_DT_SYMTAB), self._dynamic_strings
            count = table[3] // layout.size if table else self._count_hashed_symbols()
        else:
            return Symbols(exported=frozenset(), imported={})
        exported, imported = [], {}
        rows = layout.iter_unpack(self.reader.read_bytes(offset, count * layout.size, description))
        for index, (name, info, other, section) in enumerate(rows):
            if not name or not info >> 4:
                continue
            if not section:
                if info >> 4 != _STB_WEAK:
                    imported[strings[name]] = self._get_symbol_library(index)
            elif other & 3 in (0, 3) or self.type == ET_REL:  # Default or protected visibility.
                exported.append(strings[name])
        return Symbols(exported=frozenset(exported), imported=imported)

    def _get_layout(self, name: str) -> Layout:
        return Layout(self._byte_order + _LAYOUTS[name][self._bits == 64])

    @cached_property
    def _sections(self) -> list[tuple[int, ...]]:
        if not self._section_table_offset:
            return []
        layout, description = self._get_layout("section"), "the section header table"
        # If the count overflows the ELF header's field, the first section header stores it.
        count = (
            self._section_count
            or self.reader.unpack_struct(layout, self._section_table_offset, description)[3]
        )
        return self.reader.unpack_table(layout, self._section_table_offset, count, description)

    def _find_section_by_type(self, kind: int) -> tuple[int, ...] | None:
        return next((section for section in self._sections if section[1] == kind), None)

    def _read_string_table(self, index: int) -> _StringTable:
        if index >= len(self._sections):
            raise CorruptFileError(
                f"section index {index} is out of range ({len(self._sections)} sections)"
            )
        _, _, offset, size, _ = self._sections[index]
        return _StringTable(self.reader.read_bytes(offset, size, "a string table"))

    @cached_property
    def _dynamic_entries(self) -> list[tuple[int, ...]]:
        layout = self._get_layout("dynamic")
        for kind, offset, _, size in self._segments:
            if kind == _PT_DYNAMIC and size:
                rows = self.reader.unpack_table(
                    layout, offset, size // layout.size, "the dynamic section"
                )
                return rows[: next((i for i, row in enumerate(rows) if not row[0]), None)]
        return []

    @cached_property
    def _dynamic_tags(self) -> dict[int, int]:
        return {entry[0]: entry[1] for entry in self._dynamic_entries}

    def _get_tag_file_offset(self, tag: int) -> int:
        address = self._dynamic_tags.get(tag, -1)
        for kind, offset, start, size in self._segments:
            if kind == _PT_LOAD and start <= address < start + size:
                return int(offset + address - start)
        raise CorruptFileError(f"the address of dynamic tag {tag:#x} is in no PT_LOAD segment")

    @cached_property
    def _dynamic_strings(self) -> _StringTable:
        size = self._dynamic_tags.get(_DT_STRSZ, 0)
        return _StringTable(
            self.reader.read_bytes(self._get_tag_file_offset(_DT_STRTAB), size, "a string table")
        )

    @cached_property
    def _version_requirements(self) -> dict[int, tuple[str, str]]:
        requirements: dict[int, tuple[str, str]] = {}
        if _DT_VERNEED not in self._dynamic_tags:
            return requirements
        verneed_layout, vernaux_layout = self._get_layout("need"), self._get_layout("version")
        description = "a symbol version"
        offset, entry_count = self._get_tag_file_offset(_DT_VERNEED), 0
        while True:
            count, file_name_offset, aux_offset, next_offset = self.reader.unpack_struct(
                verneed_layout, offset, description
            )
            if (entry_count := entry_count + count + 1) > _MAX_SYMBOL_VERSIONS:
                raise CorruptFileError(f"DT_VERNEED has more than {_MAX_SYMBOL_VERSIONS:,} entries")
            entry_offset = offset
            for _ in range(count):
                entry_offset += aux_offset
                _, index, name, aux_offset = self.reader.unpack_struct(
                    vernaux_layout, entry_offset, description
                )
                requirements[index] = (
                    self._dynamic_strings[file_name_offset],
                    self._dynamic_strings[name],
                )
            if not next_offset:
                return requirements
            offset += next_offset

    @cached_property
    def _version_table(self) -> tuple[Layout, int] | None:
        return (
            (self._get_layout("half"), self._get_tag_file_offset(_DT_VERSYM))
            if _DT_VERSYM in self._dynamic_tags
            else None
        )

    def _get_symbol_library(self, symbol_index: int) -> str:
        if not self._version_table:
            return ""
        entry_layout, start = self._version_table
        (index,) = self.reader.unpack_struct(
            entry_layout, start + 2 * symbol_index, "a symbol version"
        )
        return self._version_requirements.get(index & _MAX_SYMBOL_VERSIONS, ("", ""))[0]

    def _count_hashed_symbols(self) -> int:
        """Count the dynamic symbols in the hash table, for a file without section headers."""

        def read_words(offset: int, count: int) -> list[int]:
            rows = self.reader.unpack_table(
                self._get_layout("word"), offset, count, "the hash table"
            )
            return [word for (word,) in rows]

        if _DT_HASH in self._dynamic_tags:
            return read_words(self._get_tag_file_offset(_DT_HASH), 2)[1]
        start = self._get_tag_file_offset(_DT_GNU_HASH)
        bucket_count, first_index, bloom_word_count, _ = read_words(start, 4)
        start += 16 + bloom_word_count * self._bits // 8
        last_index = max(read_words(start, bucket_count), default=0)
        if last_index < first_index:
            return first_index
        # The end of a chain.
        while not read_words(start + 4 * (bucket_count + last_index - first_index), 1)[0] & 1:
            last_index += 1
        return last_index + 1


def read_property[Value](path: Path, get_value: Callable[[ElfFile], Value]) -> Value | None:
    """Apply `get_value` to the ELF file at `path`. Return None if it is not valid ELF."""
    with path.open("rb") as file:
        try:
            return get_value(ElfFile(BoundedReader(file))) if file.read(4) == MAGIC else None
        except CorruptFileError:
            return None


def read_dynamic_section(path: Path) -> DynamicSection | None:
    """Return the dynamic section of `path`, or None if it is not ELF, or is corrupted."""
    return read_property(path, ElfFile.read_dynamic_section)
