"""Preserve the bytes that follow an ELF image, such as the payload of a self-extracting executable.

strip discards them. patchelf leaves them at their offset, but can add a segment after them.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from manybuild.binary import elf


def get_appended_data_offset(path: Path) -> int | None:
    """Return the offset of data after the ELF image in `path`, or None if it is only padding."""

    def find_offset(file: elf.ElfFile) -> int | None:
        offset = file.image_size
        return offset if file.reader.skip_padding(offset) < file.reader.size else None

    return elf.read_property(path, find_offset)


def read_appended_data(path: Path) -> bytes:
    """Return the data appended to the ELF file `path`, which is empty for most files."""
    if (offset := get_appended_data_offset(path)) is None:
        return b""
    with path.open("rb") as file:
        file.seek(offset)
        return file.read()


def collect_appended_data(root: Path, binaries: Iterable[Path]) -> dict[Path, bytes]:
    """Return the appended data of those `binaries` that have any, by path relative to `root`."""
    return {path.relative_to(root): data for path in binaries if (data := read_appended_data(path))}


def restore_data(root: Path, data_by_path: Mapping[Path, bytes]) -> None:
    """Append each entry of `data_by_path` to its file again, after the last rewrite.

    The copy that patchelf left in the file is preserved, since some formats locate it by absolute
    offset.
    """
    for path, data in data_by_path.items():
        with (root / path).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - len(data), 0))
            is_intact = file.read() == data
        if not is_intact:
            with (root / path).open("ab") as file:
                file.write(data)
