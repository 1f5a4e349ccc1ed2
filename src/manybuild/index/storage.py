"""Storage for artifacts and their index pages: a directory, or a prefix in object storage."""

import mimetypes
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from msgspec import Struct
lazy from azure.storage.blob import ContentSettings
lazy from fsspec import get_filesystem_class
lazy from fsspec.utils import tokenize

from manybuild.errors import UsageError
from manybuild.util.files import open_atomic, write_atomic
from manybuild.util.fsspec_directory import FsspecDirectory

_MAX_DEPTH = 3  # LABEL/simple/PROJECT
_IGNORED_NAMES = (".git", "lost+found")
# Their writes are atomic, and a listing fails rather than omit a directory. Drivers such as sftp
# guarantee neither, and an incomplete listing would drop releases from the pages.
_SUPPORTED_PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs")
# Otherwise a CDN serves a stale page, without the new release, for up to a day.
_PAGE_CACHE_CONTROL = "max-age=60"


class FileStamp(Struct, frozen=True, array_like=True):
    size: int
    token: str  # Changes whenever the content does.


class Storage(Protocol):
    """A file store with atomic writes. Paths are relative, with forward slashes."""

    def list_files(self) -> dict[str, FileStamp]: ...

    def read_bytes(self, path: str) -> bytes: ...

    def fetch_file(self, path: str) -> AbstractContextManager[Path]:
        """Return a context manager for a local file with the content and file name of `path`."""

    def create_file(self, path: str, source: Path) -> None:
        """Copy `source` to `path`. Raise an exception instead of overwriting an existing file."""

    def write_bytes(self, path: str, content: bytes) -> None: ...

    def remove_file(self, path: str) -> None: ...

    def get_free_bytes(self) -> float: ...


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int = 8
) -> list[Result]:
    """Apply `function` to `items` in threads. The first failure cancels the pending calls.

    Threads suffice because hashing and network I/O release the GIL.
    """
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, items))


def link_or_copy(source: Path, target: Path) -> None:
    with open_atomic(target) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:  # Another file system, or one without hard links.
            shutil.copyfile(source, temporary_path)


class DirectoryStorage:
    def __init__(self, root: Path) -> None:
        self.root = root

    def list_files(self) -> dict[str, FileStamp]:
        return dict(self._scan_directory("")) if self.root.exists() else {}

    def _scan_directory(self, directory: str) -> Iterator[tuple[str, FileStamp]]:
        with os.scandir(self.root / directory) as children:
            for child in children:
                path = directory + child.name
                with suppress(FileNotFoundError):  # Another run's temporary file.
                    if not child.is_dir():
                        yield path, self._create_stamp(child.stat())
                    elif directory.count("/") < _MAX_DEPTH and child.name not in _IGNORED_NAMES:
                        yield from self._scan_directory(path + "/")

    def get_stamp(self, path: str) -> FileStamp:
        return self._create_stamp((self.root / path).stat())

    @staticmethod
    def _create_stamp(file_stat: os.stat_result) -> FileStamp:
        # A copy can preserve the mtime, but never the ctime.
        return FileStamp(
            file_stat.st_size, f"{file_stat.st_ino} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
        )

    def read_bytes(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def fetch_file(self, path: str) -> AbstractContextManager[Path]:
        return nullcontext(self.root / path)

    def create_file(self, path: str, source: Path) -> None:
        target = self.root / path
        with open_atomic(target) as temporary_path:
            shutil.copyfile(source, temporary_path)
            try:
                os.link(temporary_path, target)  # Unlike a rename, it cannot replace a file.
            except OSError:
                if target.exists():
                    raise FileExistsError(f"{target} was created concurrently") from None

    def write_bytes(self, path: str, content: bytes) -> None:
        write_atomic(self.root / path, content)

    def remove_file(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)
        for parent in Path(path).parents[:-1]:
            with suppress(OSError):
                (self.root / parent).rmdir()

    def get_free_bytes(self) -> float:
        existing_ancestor = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(existing_ancestor).free


class BucketStorage:
    def __init__(self, url: str) -> None:
        protocol = url.partition("://")[0]
        if protocol not in _SUPPORTED_PROTOCOLS:
            raise UsageError(
                f"cannot publish to {protocol}://",
                "Use s3://, gs:// or az://. For other protocols, publish to a directory and copy "
                "it.",
            )
        if re.match(r"[^/]*:.*@", url.partition("://")[2]):
            raise UsageError(
                f"credentials are not allowed in {protocol}:// URLs",
                "Use the provider's standard configuration, such as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY.",
            )
        try:
            driver = get_filesystem_class(protocol)
        except ImportError as error:
            fix = "Install manybuild[storage]." if protocol == "s3" else f"{error}."
            raise UsageError(f"no driver for {protocol}:// is installed", fix) from None
        if not driver._strip_protocol(url).strip("/"):
            raise UsageError("the --to URL specifies no bucket", f"Use {protocol}://BUCKET/PREFIX.")
        self._protocol, self._url = protocol, url

    @cached_property
    def _directory(self) -> FsspecDirectory:
        """The lazily created client, so that `--check` does not require cloud credentials."""
        return FsspecDirectory(self._url, use_listings_cache=False)

    def list_files(self) -> dict[str, FileStamp]:
        return {
            path: FileStamp(info["size"], info.get("ETag") or tokenize(info))
            for path, info in self._directory.list_files().items()
        }

    def read_bytes(self, path: str) -> bytes:
        return self._directory.read_bytes(path)

    @contextmanager
    def fetch_file(self, path: str) -> Iterator[Path]:
        with _create_temporary_path(path) as local_path:
            self._directory.download_file(path, local_path)
            yield local_path

    def create_file(self, path: str, source: Path) -> None:
        self._directory.upload_file(source, path, mode="create")

    def write_bytes(self, path: str, content: bytes) -> None:
        with _create_temporary_path(path) as file:
            file.write_bytes(content)
            options = _create_header_options(self._protocol, path)
            self._directory.upload_file(file, path, **options)

    def remove_file(self, path: str) -> None:
        self._directory.remove_file(path)

    def get_free_bytes(self) -> float:
        return float("inf")


def _create_header_options(protocol: str, path: str) -> dict[str, object]:
    """Return the arguments of the driver's `put_file` that set Content-Type and Cache-Control.

    pip and uv reject an index page whose Content-Type is application/octet-stream.
    """
    content_type = mimetypes.guess_file_type(path)[0] or "application/octet-stream"
    if protocol == "s3":
        return {"ContentType": content_type, "CacheControl": _PAGE_CACHE_CONTROL}
    if protocol in ("gs", "gcs"):
        metadata = {"cache_control": _PAGE_CACHE_CONTROL}
        return {"content_type": content_type, "fixed_key_metadata": metadata}
    settings = ContentSettings(content_type=content_type, cache_control=_PAGE_CACHE_CONTROL)
    return {"content_settings": settings}


@contextmanager
def _create_temporary_path(path: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="manybuild-") as directory:
        yield Path(directory, Path(path).name)
