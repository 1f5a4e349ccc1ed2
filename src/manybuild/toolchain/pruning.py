"""Remove the development files of the libraries that manybuild's tools depend on.

CMake's package depends on OpenSSL and curl, Python's on SQLite and ncurses, and a compiler's on
zstd. Each build system searches those prefixes differently, so the files are deleted.
"""

import json
import re
from pathlib import Path

from manybuild.binary import elf

_PRUNED_PARTS = ("tools", "python", "compiler", "bazel")
# The packages whose headers and libraries are what a prefix was installed for.
_RETAINED_PACKAGE = re.compile(
    r"(python|libpython|gcc|gxx|libgcc|libstdcxx|libgomp|libsanitizer|_openmp_mutex|llvm-openmp"
    r"|clang|compiler-rt|cmake|bazel|openjdk|pkg-config).*"
)
_DEVELOPMENT_FILE = re.compile(
    r"include/.*|(lib|share)/(pkgconfig|cmake)/.*|lib/[^/]+\.(a|so)|lib/\w+Config\.sh"
    r"|bin/[^/]+[-_]config"
)


def remove_development_files(part: str, prefix: Path) -> None:
    """If `part` is pruned, keep only what the executables of `prefix` need at run time."""
    if part not in _PRUNED_PARTS:
        return
    records = (json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json"))
    paths = [
        prefix / name
        for record in records
        if not _RETAINED_PACKAGE.fullmatch(record["name"])
        for name in filter(_DEVELOPMENT_FILE.fullmatch, record["files"])
    ]
    # Select all paths before deleting any, since one symlink can point to another.
    for path in [path for path in paths if not _is_runtime_library(path)]:
        path.unlink(missing_ok=True)
    # conda-forge's wrapper appends this prefix and /usr to PKG_CONFIG_LIBDIR.
    if (executable := prefix / "bin/pkg-config.bin").exists():
        executable.replace(prefix / "bin/pkg-config")


def _is_runtime_library(path: Path) -> bool:
    """Return whether the dynamic loader can need the name `path`, as it does libtcl8.6.so."""
    if (
        path.suffix != ".so"
        or not path.is_file()
        or not (dynamic := elf.read_dynamic_section(path))
    ):
        return False
    return not path.is_symlink() or dynamic.soname in (None, path.name)
