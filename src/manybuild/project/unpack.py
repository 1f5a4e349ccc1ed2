"""Extract a tar or zip archive, with a size limit and path traversal protection."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import tarfile
lazy import zipfile
lazy import zlib

from manybuild.errors import UsageError
lazy from manybuild.binary import archive_reader

MAX_UNPACKED_BYTES = 32 << 30


def validate_archive(archive: Path) -> None:
    """Reject an untrusted `archive` that is corrupted or too large, before extracting it."""
    decompression_limit, total_bytes = archive_reader.DecompressionLimit(archive.stat().st_size), 0
    with (
        archive.open("rb") as file,
        _translate_archive_errors(archive, archive_reader.ARCHIVE_ERRORS),
    ):
        for entry in (
            archive_reader.list_zip_entries(zipfile.ZipFile(file), decompression_limit)
            if archive.suffix == ".zip"
            else archive_reader.iterate_tar_entries(file, decompression_limit)
        ):
            if (total_bytes := total_bytes + entry.size) > MAX_UNPACKED_BYTES:
                raise UsageError(f"{archive} exceeds the limit of 32 GiB when extracted")


def extract_archive(archive: Path, directory: Path) -> None:
    error_types = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)
    with _translate_archive_errors(archive, error_types):
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(directory)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(directory, filter="data")


@contextmanager
def _translate_archive_errors(
    archive: Path, error_types: tuple[type[Exception], ...]
) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"{archive} is not a valid archive", reason) from None
