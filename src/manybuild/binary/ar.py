"""Parse the `ar` format of static libraries."""

from collections.abc import Iterator

from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"  # The members are references to files outside the archive.
_HEADER_BYTES = 60
_TABLE_NAMES = (b"/", b"//", b"/SYM64/")
_DESCRIPTION = "a member of the static library"


def iterate_members(archive: BoundedReader) -> Iterator[tuple[int, BoundedReader]]:
    """Yield the offset and content of each member, except the symbol index and the name table."""
    offset = len(MAGIC)
    while offset < archive.size:
        header = archive.read_bytes(offset, _HEADER_BYTES, _DESCRIPTION)
        if not (header.endswith(b"`\n") and header[48:58].strip().isdigit()):
            raise CorruptFileError(f"{_DESCRIPTION} has an invalid ar header")
        offset += _HEADER_BYTES
        size = int(header[48:58])
        if header[:16].rstrip() not in _TABLE_NAMES:
            yield offset, archive.get_slice(offset, size, _DESCRIPTION)
        offset += size + size % 2
