"""Describe one binary: a shared or static library, an executable, an object file or GPU code."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Literal

from msgspec import Struct, field

from manybuild.binary import ar, elf, fatbin, manylinux, offload_bundle, x86_decoder
from manybuild.binary.bounded_reader import BoundedReader
from manybuild.binary.cxx_abi import AbiEvidence, CxxAbi, collect_abi_evidence
from manybuild.binary.gpu_code import GpuCode, GpuCodeStats

BinaryKind = Literal["extension", "library", "program", "static library", "object", "gpu code"]

_MAGIC_NUMBERS = (
    elf.MAGIC,
    ar.MAGIC,
    fatbin.MAGIC,
    offload_bundle.MAGIC,
    offload_bundle.COMPRESSED_MAGIC,
)
# Libraries whose SONAME has CUDA's major version. Others, such as cuFFT, are versioned
# independently.
_CUDA_SONAME = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc|nvJitLink|npp\w+)\.so\.(\d+).*")
_MAX_HASHED_CODE_BYTES = 1 << 20
_NO_SYMBOLS = elf.Symbols(exported=frozenset(), imported={})


class BinaryInfo(Struct, frozen=True, kw_only=True):
    path: str
    size: int
    kind: BinaryKind  # An extension is a library that Python can import under its file's name.
    arch: str | None = None  # None for a file of GPU code alone.
    gpu_code: tuple[GpuCode, ...] = ()
    # Toolkit versions that compiled the binary (12.8), or else the major versions that it links
    # (12).
    cuda_versions: tuple[str, ...] = field(name="cuda", default=())
    # Exact versions (13.2.51), which only newer cubins have.
    nvcc_versions: tuple[str, ...] = field(name="nvcc", default=())
    abi_evidence: AbiEvidence = AbiEvidence(imports={}, exports={}, runtime={})
    # The required symbol versions, by library.
    symbol_versions: dict[str, list[str]] = field(name="versions", default_factory=dict)
    instruction_sets: tuple[str, ...] | None = None  # See `read_instruction_sets`.
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpaths: tuple[str, ...] = field(name="search_paths", default=())
    uses_dt_rpath: bool = field(name="old_style_rpath", default=False)
    needs_executable_stack: bool = False
    symbols: elf.Symbols = _NO_SYMBOLS  # Empty unless `with_symbols` is set.
    compilers: tuple[str, ...] = ()  # From the .comment sections. Requires `with_symbols`.
    code_hash: str = ""  # See `hash_code`. Requires `with_symbols`.

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def gpu_archs(self) -> list[str]:
        return [code.gpu_arch for code in self.gpu_code]

    @property
    def cxx_abi(self) -> CxxAbi:
        return self.abi_evidence.abi

    @property
    def min_glibc(self) -> str | None:
        return manylinux.find_newest_version(
            manylinux.filter_system_versions(self.symbol_versions), "GLIBC"
        )

    @property
    def min_glibcxx(self) -> str | None:
        return manylinux.find_newest_version(
            manylinux.filter_system_versions(self.symbol_versions), "GLIBCXX"
        )


def get_linked_cuda_majors(needed_libraries: Iterable[str]) -> dict[str, str]:
    """Return the major CUDA version of each of `needed_libraries` whose SONAME contains it."""
    return {
        name: m[1]
        for name in needed_libraries
        if (m := _CUDA_SONAME.fullmatch(strip_auditwheel_hash(name)))
    }


def strip_auditwheel_hash(library_name: str) -> str:
    """Return `library_name` without the hash that auditwheel adds to a bundled library."""
    return re.sub(r"([-.][0-9a-f]{8})+(?=\.so|\.\d)", "", library_name)


def is_binary(path: str, head: bytes) -> bool:
    # Debian packages and Windows import libraries are `ar` archives too.
    if head.startswith(ar.MAGIC):
        return not path.endswith((".deb", ".lib"))
    return head.startswith(_MAGIC_NUMBERS) or path.endswith(".ptx")


def read_binary(
    path: str, reader: BoundedReader, *, with_symbols: bool = False
) -> BinaryInfo | None:
    """Parse the binary in `reader`, or return None if it contains no code of a supported format."""
    head, gpu_stats = reader.read_up_to(0, len(offload_bundle.MAGIC)), GpuCodeStats()
    if head.startswith(elf.MAGIC):
        file = elf.ElfFile(reader)
        if file.machine not in (elf.EM_CUDA, elf.EM_AMDGPU):
            return _read_host_binary(
                path, reader.size, [file], with_symbols, is_static_library=False
            )
        if file.machine == elf.EM_CUDA:
            fatbin.read_cubin(file, gpu_stats)
        else:
            offload_bundle.read_code_object(file, gpu_stats)
    elif head.startswith(ar.MAGIC):
        files = [
            elf.ElfFile(member)
            for member in list_objects(reader)
            if member.read_up_to(0, 4) == elf.MAGIC
        ]
        return (
            _read_host_binary(path, reader.size, files, with_symbols, is_static_library=True)
            if files
            else None
        )
    elif head.startswith(fatbin.MAGIC):
        fatbin.read_fatbins(reader, gpu_stats)
    elif head.startswith((offload_bundle.MAGIC, offload_bundle.COMPRESSED_MAGIC)):
        offload_bundle.read_bundles(reader, gpu_stats)
    elif path.endswith(".ptx"):
        fatbin.read_ptx(reader, gpu_stats)
    if not gpu_stats.sizes:
        return None
    return BinaryInfo(
        path=path,
        size=reader.size,
        kind="gpu code",
        gpu_code=gpu_stats.list_gpu_code(),
        cuda_versions=tuple(sorted(gpu_stats.cuda_versions, key=manylinux.get_version_sort_key)),
        nvcc_versions=tuple(sorted(gpu_stats.nvcc_versions, key=manylinux.get_version_sort_key)),
    )


def _read_host_binary(
    path: str, size: int, files: list[elf.ElfFile], with_symbols: bool, *, is_static_library: bool
) -> BinaryInfo:
    gpu_stats, first_file = GpuCodeStats(), files[0]
    exported: set[str] = set()
    imported: dict[str, str] = {}
    for file in files:
        for name, section in file.find_sections(*fatbin.SECTIONS, *offload_bundle.SECTIONS):
            if name in fatbin.SECTIONS:
                fatbin.read_fatbins(section, gpu_stats)
            else:
                offload_bundle.read_bundles(section, gpu_stats)
        file_symbols = file.read_symbols()
        exported |= file_symbols.exported
        imported |= file_symbols.imported
    if is_static_library:
        imported = {name: library for name, library in imported.items() if name not in exported}
    symbols = elf.Symbols(exported=frozenset(exported), imported=imported)
    dynamic = first_file.read_dynamic_section()
    linked_cuda_majors = set(get_linked_cuda_majors(dynamic.needed).values())
    # The DT_NEEDED entry "$ORIGIN/libx.so" is reported as a name and a search path.
    origin_paths = {
        name: posixpath.split(name)
        for name in dynamic.needed
        if name.startswith(("$ORIGIN/", "${ORIGIN}/"))
    }
    return BinaryInfo(
        path=path,
        size=size,
        kind="static library"
        if is_static_library
        else _classify_binary(path, first_file, dynamic, symbols),
        arch=first_file.arch,
        gpu_code=gpu_stats.list_gpu_code(),
        cuda_versions=tuple(
            sorted(
                gpu_stats.cuda_versions or linked_cuda_majors, key=manylinux.get_version_sort_key
            )
        ),
        nvcc_versions=tuple(sorted(gpu_stats.nvcc_versions, key=manylinux.get_version_sort_key)),
        abi_evidence=collect_abi_evidence(symbols),
        symbol_versions=first_file.read_required_versions(),
        soname=dynamic.soname,
        needed=tuple(origin_paths.get(name, ("", name))[1] for name in dynamic.needed),
        rpaths=(*dynamic.rpaths, *(path[0] for path in origin_paths.values())),
        uses_dt_rpath=dynamic.uses_dt_rpath,
        needs_executable_stack=any(map(_needs_executable_stack, files)),
        symbols=symbols if with_symbols else _NO_SYMBOLS,
        compilers=_read_compiler_names(files) if with_symbols else (),
        code_hash=hash_code(first_file) if with_symbols else "",
    )


def _needs_executable_stack(file: elf.ElfFile) -> bool:
    """Return whether `file` requires an executable stack.

    On x86, glibc and GNU ld assume that a file without the GNU-stack marker requires one.
    """
    is_default = file.arch in ("x86_64", "i686")
    if file.type == elf.ET_REL:
        return is_default and ".note.GNU-stack" not in file.section_names
    if (is_executable := file.has_executable_stack) is not None:
        return is_executable
    return is_default and file.type == elf.ET_DYN and not file.has_interpreter


def hash_code(file: elf.ElfFile) -> str:
    """Hash the size and the start of `.text`, which `strip` and `patchelf` leave unchanged.

    Return "" if `file` has no such section.
    """
    for _, section in file.find_sections(".text"):
        content = b"%d " % section.size + section.read_up_to(0, _MAX_HASHED_CODE_BYTES)
        return hashlib.sha256(content).hexdigest()
    return ""


def _read_compiler_names(files: list[elf.ElfFile]) -> tuple[str, ...]:
    comments = (
        section.read_up_to(0, 1 << 16)
        for file in files
        for _, section in file.find_sections(".comment")
    )
    names = (name.decode(errors="replace") for comment in comments for name in comment.split(b"\0"))
    return tuple(dict.fromkeys(filter(None, names)))


def read_instruction_sets(reader: BoundedReader, max_code_bytes: int) -> tuple[str, ...] | None:
    """Return the extensions that an x86-64 binary uses, or None if its code was not decoded."""
    objects = list_objects(reader)
    files = (elf.ElfFile(member) for member in objects if member.read_up_to(0, 4) == elf.MAGIC)
    sections = [
        section
        for file in files
        for _, section in file.find_sections(
            *(n for n in file.section_names if n.startswith(".text"))
        )
    ]
    # In a corrupted file, sections can overlap.
    code_bytes = sum(section.size for section in sections)
    if (
        not 0 < code_bytes <= min(max_code_bytes, reader.size)
        or not x86_decoder.is_decoder_available()
    ):
        return None
    return x86_decoder.find_extensions(section.read_up_to(0, section.size) for section in sections)


def _classify_binary(
    path: str, file: elf.ElfFile, dynamic: elf.DynamicSection, symbols: elf.Symbols
) -> BinaryKind:
    if file.type not in (elf.ET_EXEC, elf.ET_DYN):
        return "object"
    location = PurePosixPath(path)
    module = location.name.partition(".")[0]
    module = location.parent.name if module == "__init__" else module
    if path.endswith(".so") and {f"PyInit_{module}", f"PyModExport_{module}"} & symbols.exported:
        return "extension"
    if not (dynamic.needed or symbols.exported):  # Linked statically, or only debug information.
        return "object" if ".so" in location.name or path.endswith(".debug") else "program"
    # A position-independent executable is a shared object too, and some libraries have an
    # interpreter.
    is_executable = file.type == elf.ET_EXEC or (file.has_interpreter and not dynamic.soname)
    return "program" if is_executable else "library"


def list_objects(reader: BoundedReader) -> Iterator[BoundedReader]:
    """Yield the members of the static library `reader`, or `reader` itself for another format."""
    if reader.read_up_to(0, len(ar.MAGIC)) != ar.MAGIC:
        yield reader
    else:
        yield from (member for _, member in ar.iterate_members(reader))
