"""The files below a URL or a local path, accessed through an fsspec driver."""

from pathlib import Path
from typing import Any

lazy import fsspec


class FsspecDirectory:
    """A directory whose file names are relative to `url`, with forward slashes.

    The constructor passes `options` to the fsspec driver, and raises `ImportError` if the driver is
    not installed.
    """

    def __init__(self, url: str, subdirectory: str = "", **options: object) -> None:
        self._filesystem, root = fsspec.url_to_fs(url, **options)
        self._prefix = f"{root.rstrip('/')}/{subdirectory}".rstrip("/") + "/"

    def list_files(self) -> dict[str, dict[str, Any]]:
        """Return the driver's metadata for each file, recursively, by name."""
        info_by_path = self._filesystem.find(self._prefix, detail=True)
        return {path.removeprefix(self._prefix): info for path, info in info_by_path.items()}

    def get_size(self, name: str) -> int:
        return int(self._filesystem.size(self._prefix + name))

    def read_bytes(self, name: str, max_bytes: int | None = None) -> bytes:
        byte_range = {} if max_bytes is None else {"start": 0, "end": max_bytes}
        return bytes(self._filesystem.cat_file(self._prefix + name, **byte_range))

    def write_bytes(self, name: str, content: bytes) -> None:
        self._filesystem.pipe_file(self._prefix + name, content)

    def download_file(self, name: str, path: Path) -> None:
        self._filesystem.get_file(self._prefix + name, str(path))

    def upload_file(self, path: Path, name: str, **options: object) -> None:
        self._filesystem.put_file(str(path), self._prefix + name, **options)

    def remove_file(self, name: str) -> None:
        self._filesystem.rm_file(self._prefix + name)
