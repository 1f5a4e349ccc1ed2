"""Make a new compiler link C++ code that runs on the old libstdc++ of a manylinux policy.

conda-forge's gcc links against its own libstdc++, whose newer symbols old systems lack. The
directory created here is first on the library path. Its `libstdc++.so` is a linker script that
takes only those newer symbols from a static archive, with hidden visibility, and all others from
the system's library, as Red Hat's toolsets do.
"""

import io
import re
import struct
from pathlib import Path

lazy from elftools.elf.elffile import ELFFile

from manybuild.binary import ar, manylinux
from manybuild.binary.bounded_reader import BoundedReader
from manybuild.util import process

_ARCHIVE_NAME = "libstdc++_nonshared.a"
_LINKER_OPTIONS = ("--exclude-libs", _ARCHIVE_NAME, "--allow-shlib-undefined")
_ELF_SYMBOL = struct.Struct("<IBBHQQ")  # Elf64_Sym: name, info, other, section, value, size
_GLOBAL, _WEAK, _UNIQUE = 1, 2, 10


def create_compat_directory(directory: Path, tool_prefix: str, glibc: str, arch: str) -> None:
    """Write the archive, linker scripts and compiler configuration to `directory`.

    `tool_prefix` is the path prefix of the compiler's executables, as in `{tool_prefix}g++`.
    """

    def find_library(name: str) -> Path:
        # With the user's LIBRARY_PATH, the result could be another compiler's library.
        output = process.check_output([f"{tool_prefix}g++", f"-print-file-name={name}"], env={})
        return Path(output.strip()).resolve()

    archive = directory / _ARCHIVE_NAME
    content = bytearray(find_library("libstdc++.a").read_bytes())
    inputs = [archive]
    # glibc 2.17's libstdc++ predates the cxx11 ABI and its locales, so none of it can be used.
    if glibc != "2.17":
        shared_library = find_library("libstdc++.so")
        _undefine_symbols(content, _list_policy_symbols(tool_prefix, shared_library, glibc, arch))
        inputs.append(shared_library)
    archive.write_bytes(content)
    process.check_output([f"{tool_prefix}ranlib", archive], env={})
    (directory / "libstdc++.so").write_text(f"GROUP ( {' '.join(map(str, inputs))} )\n")
    # libgcc.a comes first, to supply the newer helper functions. It contains no unwinder.
    (directory / "libgcc_s.so").write_text("GROUP ( -lgcc libgcc_s.so.1 )\n")
    (directory / "clang.cfg").write_text(f"-L{directory}\n-Wl,{','.join(_LINKER_OPTIONS)}\n")
    (directory / "specs").write_text(
        _format_gcc_specs(
            specs_path.read_text() if (specs_path := find_library("specs")).exists() else ""
        )
    )


def get_gcc_options(directory: Path) -> list[str]:
    return [f"-L{directory}", f"-specs={directory / 'specs'}"]


def get_clang_options(directory: Path) -> list[str]:
    """Return the options that load the configuration file in `directory`.

    clang does not warn about unused link options in a compile if they come from a file.
    """
    return ["--config", str(directory / "clang.cfg")]


def get_compat_link_args(directory: Path, symbols: list[str], output: Path) -> list[str | Path]:
    """Return the compiler arguments that link a library exporting exactly `symbols`."""
    archive, version_script = output.with_suffix(".a"), output.with_suffix(".map")
    # --exclude-libs would hide all its symbols under the original name.
    archive.symlink_to(directory / _ARCHIVE_NAME)
    version_script.write_text("{ global: " + "".join(f"{s}; " for s in symbols) + "local: *; };\n")
    linker_options = [f"--require-defined={symbol}" for symbol in symbols]
    linker_options += [
        f"--version-script={version_script}",
        f"-soname={output.name}",
        "--gc-sections",
        "-zdefs",
    ]
    xlinker_args = (argument for option in linker_options for argument in ("-Xlinker", option))
    return ["-shared", "-s", "-pthread", "-o", output, *xlinker_args, archive]


def _format_gcc_specs(original_specs: str) -> str:
    """Return a specs file with the link options, so that `gcc -v` does not become a link.

    Executables that a build runs keep conda-forge's RPATH into the compiler's prefix. Shared
    libraries, which are distributed, never get it.
    """
    specs = f"*link:\n+ {' '.join(_LINKER_OPTIONS)}\n\n"
    if command := re.search(r"^\*link_command:\n(.+\n)+", original_specs, re.MULTILINE):
        specs += re.sub(r"-rpath [^\s}]+", r"%{!shared:\g<0>}", command[0]) + "\n"
    return specs


def _list_policy_symbols(
    tool_prefix: str, shared_library: Path, glibc: str, arch: str
) -> set[bytes]:
    """Return the symbols of `shared_library` whose version the manylinux policy guarantees."""
    policy = manylinux.find_policy(glibc)
    assert policy
    allowed_versions = {
        f"{family}_{version}"
        for family, versions in policy.symbol_versions[arch].items()
        for version in versions
    }
    listing = process.check_output(
        [f"{tool_prefix}nm", "-D", "--defined-only", "--with-symbol-versions", shared_library],
        env={},
    )
    symbols = re.findall(r"(\S+)@@(\S+)", listing)
    return {symbol.encode() for symbol, version in symbols if version in allowed_versions}


def _undefine_symbols(archive: bytearray, names: set[bytes]) -> None:
    """Convert the definitions of `names` in `archive` to undefined references.

    The linker includes an archive member in full. Otherwise, one new function would pull in private
    copies of adjacent symbols, such as `std::cout` and the IDs of locale facets, that the system's
    library has never initialized.
    """
    for start, reader in ar.iterate_members(BoundedReader(io.BytesIO(archive))):
        member = reader.read_up_to(0, reader.size)
        if member.startswith(b"\x7fELF"):
            elf = ELFFile(io.BytesIO(member))
            # The tables come last, after thousands of sections that are slow to parse.
            sections = map(elf.get_section, reversed(range(elf.num_sections())))
            table = next((s for s in sections if s["sh_type"] == "SHT_SYMTAB"), None)
            if table:
                strings = elf.get_section(table["sh_link"]).data()
                table_offset = start + table["sh_offset"]
                for offset in range(
                    table_offset, table_offset + table["sh_size"], _ELF_SYMBOL.size
                ):
                    name, info, _, section, _, _ = _ELF_SYMBOL.unpack_from(archive, offset)
                    is_exported = section and info >> 4 in (_GLOBAL, _WEAK, _UNIQUE)
                    if is_exported and strings[name : strings.index(0, name)] in names:
                        _ELF_SYMBOL.pack_into(
                            archive, offset, name, _GLOBAL << 4 | info & 15, 0, 0, 0, 0
                        )
