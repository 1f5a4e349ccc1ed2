"""The x86-64 level that a binary's GNU property note requires, which the loader enforces."""

import re
from pathlib import Path

from manybuild.binary import elf
from manybuild.binary.binary_info import hash_code
from manybuild.package import rpath
from manybuild.workspace.workspace import Workspace

# GNU_PROPERTY_X86_ISA_1_NEEDED and the size of its value, which has one bit for each level.
_PROPERTY_HEADER = (0xC0008002).to_bytes(4, "little") + (4).to_bytes(4, "little")
_PROPERTY = re.compile(re.escape(_PROPERTY_HEADER) + b"(.{4})", re.DOTALL)
BASELINE_LEVEL = 1


def read_level(file: elf.ElfFile) -> int:
    """Return the x86-64 level of `file` (2 for x86-64-v2), or `BASELINE_LEVEL` if it has none."""
    match = _PROPERTY.search(_read_note(file))
    return max(int.from_bytes(match[1], "little").bit_length() if match else 0, BASELINE_LEVEL)


def reset_inherited_levels(root: Path, workspace: Workspace) -> None:
    """Reset the x86-64 level that executables below `root` inherit from the sysroot's crt1.o.

    That object records the level that its distribution's libc.so.6 requires, such as x86-64-v2 in
    the glibc 2.34 sysroot. A dynamically linked executable runs with the user's libc instead.
    """
    sysroot = workspace.toolchain.sysroot
    if not sysroot or not (startup_object := sysroot / "usr/lib64/crt1.o").is_file():
        return
    inherited_level = elf.read_property(startup_object, read_level)
    if inherited_level in (None, BASELINE_LEVEL):
        return
    for path, dynamic in rpath.find_binaries(root).items():
        if (
            "libc.so.6" in dynamic.needed
            and elf.read_property(path, read_level) == inherited_level
            and workspace.link_log.has_linked(elf.read_property(path, hash_code) or "")
        ):
            note = elf.read_property(path, _read_note) or b""
            baseline_property = _PROPERTY_HEADER + BASELINE_LEVEL.to_bytes(4, "little")
            baseline_note = _PROPERTY.sub(baseline_property, note)
            path.chmod(path.stat().st_mode | 0o200)
            path.write_bytes(path.read_bytes().replace(note, baseline_note, 1))


def get_target_level(workspace: Workspace) -> int:
    """Return the highest x86-64 level whose characteristic extension `build.cpu` supports."""
    extensions = workspace.cpu_target.probed_extensions if workspace.cpu_target else frozenset()
    levels = {"sse4.2": 2, "avx2": 3, "avx512f": 4}
    return max((levels[name] for name in levels.keys() & extensions), default=BASELINE_LEVEL)


def _read_note(file: elf.ElfFile) -> bytes:
    return b"".join(
        note.read_up_to(0, note.size) for _, note in file.find_sections(".note.gnu.property")
    )
