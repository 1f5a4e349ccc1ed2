"""Write verify/glibc_symbols.json from the libraries of conda-forge's newest sysroots."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile

from manybuild.binary import manylinux
from manybuild.cache.directory import Cache
from manybuild.platforms.linux import CONDA_SUBDIRS
from manybuild.toolchain import requests
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.verify.glibc_symbols import DATA_FILE

OLDEST_RELEASE = "2.17"
SYSROOTS = {"x86_64": "2.39", "aarch64": "2.34"}
# The libraries that every Python process has loaded, and into which the others have been merged.
LIBRARIES = ("libc.so.6", "libm.so.6", "ld-linux-*.so.?")


def read_symbol_releases(library: Path) -> Iterator[tuple[str, str]]:
    with library.open("rb") as file:
        sections = {section["sh_type"]: section for section in ELFFile(file).iter_sections()}
        versions = {
            definition["vd_ndx"]: next(names).name
            for definition, names in sections["SHT_GNU_verdef"].iter_versions()
        }
        for index, symbol in enumerate(sections["SHT_DYNSYM"].iter_symbols()):
            version_index = sections["SHT_GNU_versym"].get_symbol(index)["ndx"]
            if isinstance(version_index, int) and symbol["st_shndx"] not in (
                "SHN_UNDEF",
                "SHN_ABS",
            ):
                match = re.fullmatch(r"GLIBC_([\d.]+)", versions[version_index & 0x7FFF])
                if match:
                    yield (
                        symbol.name,
                        max(match[1], OLDEST_RELEASE, key=manylinux.get_version_sort_key),
                    )


def main() -> None:
    environments, releases = EnvironmentManager(Cache.from_environment()), dict[str, str]()
    for arch, glibc in SYSROOTS.items():
        specs = (f"sysroot_{CONDA_SUBDIRS[arch]} {glibc}.*",)
        request = requests.CondaRequest(
            part="sysroot", platform="linux-64", glibc=glibc, specs=specs
        )
        prefix = environments.install_prefix(request)
        for library in (p for name in LIBRARIES for p in prefix.glob(f"*/sysroot/lib64/{name}")):
            for symbol, release in read_symbol_releases(library):
                releases[symbol] = min(
                    release, releases.get(symbol, release), key=manylinux.get_version_sort_key
                )
    entries = []
    for release in sorted(set(releases.values()), key=manylinux.get_version_sort_key):
        names = json.dumps(sorted(name for name in releases if releases[name] == release))
        entries.append(textwrap.fill(f'"{release}": {names}', 100))
    DATA_FILE.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    main()
