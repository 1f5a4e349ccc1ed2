"""Storage that several hosts read and write: Redis, a directory or object storage.

Remote storage is only an optimization: its first failure causes a warning, and the run continues
without the storage.
"""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Protocol

lazy import redis

from manybuild.errors import UsageError
from manybuild.util import process, process_scope
from manybuild.util.fsspec_directory import FsspecDirectory
from manybuild.util.redaction import create_redactor, list_address_secrets

_logger = logging.getLogger(__name__)

_KEY_PREFIX = "manybuild-1"
_READ_TIMEOUT_SECONDS = 10
_WRITE_TIMEOUT_SECONDS = 60  # Includes time for the server to evict entries.
_MIN_BYTES_PER_SECOND = 100_000
_UPLOAD_THREAD_COUNT = 4
_S3_PROBE = "probe"  # An object that every writer uploads, to test for read permission.


class _StorageBackend(Protocol):
    def get_size(self, name: str) -> int | None: ...
    def read_bytes(self, name: str) -> bytes | None: ...
    def download_file(self, name: str, path: Path) -> None: ...
    def upload_file(self, path: Path, name: str) -> None: ...
    def check_read_access(self) -> None:
        """Raise `PermissionError` if every cache miss may have been caused by denied access."""


class _RedisBackend:
    def __init__(self, url: str) -> None:
        self._client = redis.Redis.from_url(url, socket_timeout=_READ_TIMEOUT_SECONDS)

    def get_size(self, name: str) -> int | None:
        return int(self._client.strlen(f"{_KEY_PREFIX}/{name}")) or None

    def read_bytes(self, name: str) -> bytes | None:
        return self._client.get(f"{_KEY_PREFIX}/{name}")  # type: ignore[return-value]

    def download_file(self, name: str, path: Path) -> None:
        path.write_bytes(self.read_bytes(name) or b"")

    def upload_file(self, path: Path, name: str) -> None:
        self._client.set(f"{_KEY_PREFIX}/{name}", path.read_bytes())

    def check_read_access(self) -> None:
        """Do nothing: Redis reports a denied read as an error, never as a miss."""


class _FsspecBackend:
    """An fsspec backend. Directory writes are not atomic, so readers must verify the content."""

    def __init__(self, url: str) -> None:
        is_local = "://" not in url or url.startswith("file://")
        options = {"auto_mkdir": True} if is_local else {}
        self._directory = FsspecDirectory(url, _KEY_PREFIX, **options)

    def get_size(self, name: str) -> int | None:
        try:
            return self._directory.get_size(name)
        except FileNotFoundError:
            return None

    def read_bytes(self, name: str) -> bytes | None:
        try:
            return self._directory.read_bytes(name)
        except FileNotFoundError:
            return None

    def download_file(self, name: str, path: Path) -> None:
        self._directory.download_file(name, path)

    def upload_file(self, path: Path, name: str) -> None:
        self._directory.upload_file(path, name)

    def check_read_access(self) -> None:
        """Do nothing: a denied read raises an error immediately."""


class _S3Backend(_FsspecBackend):
    """An S3 backend. Without s3:ListBucket, a missing key causes AccessDenied, not NoSuchKey."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._has_denied_read = False
        self._has_successful_read = False
        self._is_probe_uploaded = False

    def get_size(self, name: str) -> int | None:
        return self._look_up(super().get_size, name)

    def read_bytes(self, name: str) -> bytes | None:
        return self._look_up(super().read_bytes, name)

    def upload_file(self, path: Path, name: str) -> None:
        super().upload_file(path, name)
        if not self._is_probe_uploaded:
            self._is_probe_uploaded = True
            self._directory.write_bytes(_S3_PROBE, _KEY_PREFIX.encode())

    def check_read_access(self) -> None:
        if self._has_denied_read and not self._has_successful_read and not self.get_size(_S3_PROBE):
            reason = "S3 denied every read. Grant s3:GetObject"
            if not self._is_probe_uploaded:
                reason += ", unless nothing has been uploaded there yet"
            raise PermissionError(reason)

    def _look_up[T](self, operation: Callable[[str], T | None], name: str) -> T | None:
        try:
            result = operation(name)
        except PermissionError as error:
            self._require_access_denied(error, name)
            self._has_denied_read = True
            return None
        if result is not None:
            self._has_successful_read = True
        return result

    def _require_access_denied(self, error: PermissionError, name: str) -> None:
        """Raise `PermissionError` unless `error` is AccessDenied. Bad credentials cause 403 too."""
        if _get_s3_error_code(error) == "403":  # A response to HEAD has no body with a code.
            try:
                self._directory.read_bytes(name, max_bytes=1)
            except FileNotFoundError:
                return
            except PermissionError as detailed_error:
                error = detailed_error
            else:
                return  # Another host uploaded `name` between the two requests.
        if _get_s3_error_code(error) != "AccessDenied":
            raise error


def _get_s3_error_code(error: PermissionError) -> str | None:
    """Return the code of the botocore ClientError that s3fs translated into `error`."""
    response = getattr(error.__cause__, "response", {})
    code: str | None = response.get("Error", {}).get("Code")
    return code


def _create_backend(url: str) -> _StorageBackend:
    if url.startswith(("redis://", "rediss://", "unix://")):
        return _RedisBackend(url)
    return _S3Backend(url) if url.startswith(("s3://", "s3a://")) else _FsspecBackend(url)


class RemoteStorage:
    def __init__(
        self, url: str, description: str, *, writable: bool, warn: Callable[[str], None]
    ) -> None:
        self._description, self.writable, self._warn = description, writable, warn
        self._is_readable = True
        self._corrupted_names: set[str] = set()
        self._warning_lock = threading.Lock()
        self._upload_queue: queue.Queue[tuple[Path, str]] = queue.Queue()
        self._uploader_lock = threading.Lock()
        self._uploader_count = 0
        self._redact = create_redactor(list_address_secrets(url))
        try:
            self._backend = _create_backend(url)
        except ImportError as error:
            fix = "Install that package. For S3, install manybuild[storage]."
            raise UsageError(
                f"{description} requires a package that is not installed", str(error), fix
            ) from None
        except ValueError as error:
            fix = "Specify a directory, or a URL such as redis://host:6379 or s3://bucket/path."
            raise UsageError(
                f"{description} has an invalid URL",
                self._format_redacted_error(error),
                fix,
            ) from None

    def has_entry(self, name: str, size: int) -> bool:
        return (
            name not in self._corrupted_names
            and self._run_with_timeout(lambda: self._backend.get_size(name)) == size
        )

    def mark_corrupted(self, name: str) -> None:
        """Treat the entry `name` as absent from now on, so that it is uploaded again."""
        self._corrupted_names.add(name)
        self._warn(f"warning: {name} in {self._description} does not match its hash; ignoring it")

    def read_bytes(self, name: str) -> bytes | None:
        """Return the entry `name`, of at most a few megabytes, or None if absent or unreadable."""
        return self._run_with_timeout(
            lambda: self._backend.read_bytes(name),
            size=_READ_TIMEOUT_SECONDS * _MIN_BYTES_PER_SECOND,
        )

    def download_file(self, name: str, path: Path, size: int) -> bool:
        """Download the entry `name` to `path` if it has `size` bytes. Return True on success."""
        if not self.has_entry(name, size):
            return False
        _logger.info("downloading %s (%d bytes) from %s", name, size, self._description)
        self._run_with_timeout(lambda: self._backend.download_file(name, path), size=size)
        return self._is_readable

    def upload_file(self, path: Path, name: str) -> None:
        if self.writable:
            size = path.stat().st_size
            self._run_with_timeout(
                lambda: self._backend.upload_file(path, name), size=size, is_write=True
            )

    def enqueue_upload(self, path: Path, name: str) -> None:
        if not self.writable:
            return
        with self._uploader_lock:
            if self._uploader_count < _UPLOAD_THREAD_COUNT:
                process_scope.start_thread(self._process_upload_queue)
                self._uploader_count += 1
            self._upload_queue.put((path, name))

    def wait_for_uploads(self) -> None:
        self._upload_queue.join()
        self._run_with_timeout(self._backend.check_read_access)

    def _process_upload_queue(self) -> None:
        """Upload until the queue is empty, so that no thread outlives the run."""
        while True:
            with self._uploader_lock:
                if self._upload_queue.empty():
                    self._uploader_count -= 1
                    return
                path, name = self._upload_queue.get()
            with suppress(OSError):  # The entry has been deleted.
                if not process.is_stopping():
                    self.upload_file(path, name)
            self._upload_queue.task_done()

    def _run_with_timeout[T](
        self, action: Callable[[], T], *, size: int = 0, is_write: bool = False
    ) -> T | None:
        """Return the result of `action`, or None if it fails or exceeds a timeout scaled by `size`.

        `action` runs in a thread, because the client libraries retry for minutes and have no common
        timeout option.
        """
        if not self._is_readable:
            return None
        future: Future[T] = Future()

        def run_action() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        timeout_seconds = _WRITE_TIMEOUT_SECONDS if is_write else _READ_TIMEOUT_SECONDS
        threading.Thread(target=run_action, daemon=True).start()
        try:
            return future.result(timeout_seconds + size / _MIN_BYTES_PER_SECOND)
        except Exception as error:  # Each client raises different exception types.
            with self._warning_lock:
                if self.writable if is_write else self._is_readable:
                    consequence = (
                        "written, so it is now read-only" if is_write else "read, so it is disabled"
                    )
                    self._warn(
                        f"warning: {self._description} cannot be {consequence}: "
                        f"{self._format_redacted_error(error)}"
                    )
                self.writable, self._is_readable = False, self._is_readable and is_write
            return None

    def _format_redacted_error(self, error: Exception) -> str:
        return self._redact(str(error) or "timed out")
