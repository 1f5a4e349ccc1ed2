"""Make bundled prebuilt C++ libraries compatible with the manylinux tag's libstdc++.

conda-forge's libraries require a few symbols of a newer libstdc++ than the tag guarantees. The
project's binaries link those statically (toolchain/static_libstdcxx.py).
Prebuilt libraries cannot be relinked, so their copies import the same code from one small shim
library instead of from the system.
"""

import shutil
import struct
from pathlib import Path
from typing import Any

lazy from elftools.elf.elffile import ELFFile
lazy from elftools.elf.hash import ELFHashTable

from manybuild.binary import elf, manylinux
from manybuild.binary.bounded_reader import BoundedReader
from manybuild.errors import create_diagnosed_error
from manybuild.toolchain import static_libstdcxx, system
from manybuild.workspace.workspace import Workspace

_LIBSTDCXX_SONAME, _SHIM_LIBRARY_NAME = "libstdc++.so.6", "libcxxadditions.so"
_UNVERSIONED = struct.pack("<H", 1)


def patch_libstdcxx_requirements(
    libraries: dict[str, Path], workspace: Workspace, output_directory: Path
) -> dict[str, Path]:
    """Write patched copies of `libraries` to `output_directory` if any requires newer libstdc++.

    Return a mapping from each added library's name to the static library that provides its code.
    """
    recipe, toolchain = workspace.recipe, workspace.toolchain
    if not (compiler := toolchain.compiler) or not compiler.compat_directory:
        return {}
    glibc = recipe.toolchain.glibc
    policy = manylinux.find_policy(glibc)
    assert policy
    missing_by_library: dict[str, list[str]] = {}
    for name, path in libraries.items():
        with path.open("rb") as file:
            versions = elf.ElfFile(BoundedReader(file)).read_required_versions()
        libstdcxx_versions = versions.get(_LIBSTDCXX_SONAME, [])
        missing_versions = policy.find_missing_versions(
            recipe.arch, libstdcxx_versions + versions.get("libgcc_s.so.1", [])
        )
        # The libstdc++ of glibc 2.17 systems does not implement the C++11 ABI, whose locales a shim
        # cannot provide.
        fixable_versions = libstdcxx_versions if glibc != "2.17" else ()
        if unfixable_versions := sorted(set(missing_versions).difference(fixable_versions)):
            raise create_diagnosed_error(
                "libstdcxx-too-old",
                f"{name} requires {', '.join(unfixable_versions)}, which {policy.name} does not "
                "guarantee",
                "Increase toolchain.glibc, select an older release of the library in "
                "toolchain.packages, or list it in package.exclude if users install it separately.",
            )
        if missing_versions:
            missing_by_library[path.name] = missing_versions
    if not missing_by_library:
        return {}
    output_directory.mkdir()
    # Copy all libraries, since they resolve each other through $ORIGIN.
    for path in set(libraries.values()):
        shutil.copyfile(path, output_directory / path.name)
    for name, path in libraries.items():
        if not (output_directory / name).exists():
            (output_directory / name).symlink_to(path.name)
    symbols = {
        symbol
        for name, missing_versions in missing_by_library.items()
        for symbol in _remove_symbol_versions(output_directory / name, missing_versions)
    }
    link_arguments = static_libstdcxx.get_compat_link_args(
        compiler.compat_directory, sorted(symbols), output_directory / _SHIM_LIBRARY_NAME
    )
    workspace.run_command(
        [*compiler.cxx, *link_arguments], "linking the libstdc++ shim for bundled libraries"
    )
    patchelf_command: list[str | Path] = [
        toolchain.tools_prefix / "bin/patchelf",
        "--add-needed",
        _SHIM_LIBRARY_NAME,
    ]
    workspace.run_command(
        [*patchelf_command, *(output_directory / name for name in missing_by_library)], "patchelf"
    )
    return {
        _SHIM_LIBRARY_NAME: Path(
            system.query_command(*compiler.cxx, "-print-file-name=libstdc++.a")
        ).resolve()
    }


def _remove_symbol_versions(library: Path, versions: list[str]) -> list[str]:
    """Make the symbols of `versions` in `library` unversioned, and return their names.

    A version requirement cannot be deleted, so it is truncated to its family's first version:
    GLIBCXX_3.4.29 to GLIBCXX_3.4.
    """
    edits: dict[int, bytes] = {}
    with library.open("r+b") as file:
        sections: dict[str, Any] = {s["sh_type"]: s for s in ELFFile(file).iter_sections()}
        verneed_section, versym_section = sections["SHT_GNU_verneed"], sections["SHT_GNU_versym"]
        indexes, verneed_offset = set(), verneed_section["sh_offset"]
        for verneed, entries in verneed_section.iter_versions():
            entry_offset = verneed_offset + verneed["vn_aux"]
            for entry in entries:
                if entry.name in versions:
                    base_version = entry.name.rpartition(".")[0]
                    edits[entry_offset] = struct.pack("<I", ELFHashTable.elf_hash(base_version))
                    name_offset = verneed_section.stringtable["sh_offset"] + entry["vna_name"]
                    edits[name_offset + len(base_version)] = b"\0"
                    indexes.add(entry["vna_other"])
                entry_offset += entry["vna_next"]
            verneed_offset += verneed["vn_next"]
        names = []
        for symbol_index, (index,) in enumerate(struct.iter_unpack("<H", versym_section.data())):
            if index in indexes:
                edits[versym_section["sh_offset"] + 2 * symbol_index] = _UNVERSIONED
                names.append(sections["SHT_DYNSYM"].get_symbol(symbol_index).name)
        for offset, content in edits.items():
            file.seek(offset)
            file.write(content)
    return names
