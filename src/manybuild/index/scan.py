"""Scan a site (an output directory or a publishing target) for verified artifacts.

Each artifact has a sidecar file: the manifest that a build wrote, or the entry that `publish`
stored. So sites can be merged by copying, and publishers cannot overwrite each other's changes.
Sidecars are not hidden files, since `cp site/*` and many CI steps skip those. The scan cache only
avoids rereading sidecars, and can be deleted.
"""

from contextlib import suppress

import msgspec
from msgspec import Struct, field

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.supersession import ArtifactOrigin, find_superseded
from manybuild.index import entries
from manybuild.index.entries import (
    FORMAT_VERSION,
    METADATA_SUFFIX,
    IndexEntry,
    UnverifiedArtifactError,
)
from manybuild.index.storage import FileStamp, Storage, parallel_map
from manybuild.project.output_filter import SCAN_CACHE_FILENAME
from manybuild.util.versioned_file import read_versioned_json

_ENTRY_SUFFIX = ".entry.json"
_SIDECAR_SUFFIXES = (manifests.SUFFIX, _ENTRY_SUFFIX)  # The later one takes precedence.


def get_entry_path(file: str) -> str:
    return file + _ENTRY_SUFFIX


class ScannedArtifact(Struct, frozen=True, omit_defaults=True):
    entry: IndexEntry
    stamps: dict[str, FileStamp]  # The files that the entry was derived from.
    # Whether the artifact's content was verified against the entry's hash.
    is_hash_verified: bool = field(name="hashed")
    origin: ArtifactOrigin | None = None  # None for a published file, which is never superseded.


class _ScanCache(Struct):
    version: int = FORMAT_VERSION
    artifacts: dict[str, ScannedArtifact] = field(name="known", default_factory=dict)


class IndexScan:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.files = storage.list_files()
        self.artifacts: dict[str, ScannedArtifact] = {}  # By file name.
        self.exclusions: dict[str, str] = {}  # The reason for each excluded file.
        # The files with a manifest that were not in the scan cache.
        self.newly_hashed_files: set[str] = set()
        self._saved_cache_content = (
            storage.read_bytes(SCAN_CACHE_FILENAME) if SCAN_CACHE_FILENAME in self.files else b""
        )
        with suppress(msgspec.DecodeError):
            scan_cache = msgspec.json.decode(self._saved_cache_content, type=_ScanCache)
            if scan_cache.version == FORMAT_VERSION:
                self.artifacts = scan_cache.artifacts
        self.apply_listing(self.files)

    @property
    def entries(self) -> list[IndexEntry]:
        return [
            artifact.entry
            for file, artifact in self.artifacts.items()
            if file not in self.exclusions
        ]

    @property
    def nested_sites(self) -> set[str]:
        """The subdirectories that contain artifacts, such as nightly/ below the storage root."""
        return {
            path.rpartition("/")[0]
            for path in self.files
            if "/" in path and path.endswith(_SIDECAR_SUFFIXES)
        }

    def apply_listing(self, files: dict[str, FileStamp]) -> None:
        """Replace the listing with `files`, and read only the artifacts that changed."""
        self.files, self.exclusions = files, {}
        sidecar_paths = {
            path.removesuffix(suffix): path
            for suffix in _SIDECAR_SUFFIXES
            for path in files
            if path.endswith(suffix) and "/" not in path
        }
        self.artifacts = {
            file: artifact
            for file, artifact in self.artifacts.items()
            if sidecar_paths.get(file) in artifact.stamps
            and artifact.stamps.items() <= files.items()
            if artifact.origin or sidecar_paths[file] == get_entry_path(file)
        }

        def scan_artifact(file: str) -> None:
            try:
                self.record_artifact(
                    *self._read_artifact(file, sidecar_paths[file]),
                    sidecar_path=sidecar_paths[file],
                )
            except UnverifiedArtifactError as error:
                self.exclusions[file] = str(error)

        parallel_map(scan_artifact, sidecar_paths.keys() - self.artifacts.keys())
        origins = {
            file: artifact.origin for file, artifact in self.artifacts.items() if artifact.origin
        }
        for file, replacement in find_superseded(origins).items():
            self.exclusions[file] = f"it is superseded by {replacement}"

    def record_artifact(
        self,
        entry: IndexEntry,
        is_hash_verified: bool,
        origin: ArtifactOrigin | None = None,
        *,
        sidecar_path: str,
    ) -> None:
        paths = (sidecar_path, entry.file, entry.path, entry.file + METADATA_SUFFIX)
        stamps = {path: self.files[path] for path in paths if path in self.files}
        self.artifacts[entry.file] = ScannedArtifact(entry, stamps, is_hash_verified, origin)

    def _read_artifact(
        self, file: str, sidecar_path: str
    ) -> tuple[IndexEntry, bool, ArtifactOrigin | None]:
        if sidecar_path == get_entry_path(file):
            return self._read_published_entry(file), False, None
        with self.storage.fetch_file(sidecar_path) as path:
            manifest = manifests.read_manifest(path)
        if not manifest:
            raise UnverifiedArtifactError("its manifest is corrupted")
        if file not in self.files:
            raise UnverifiedArtifactError("the file is missing")
        with self.storage.fetch_file(file) as path:
            entry = entries.create_index_entry(path, manifest)
            origin = ArtifactOrigin.from_manifest(manifest, path.stat().st_mtime)
        self.newly_hashed_files.add(file)
        return entry, True, origin

    def _read_published_entry(self, file: str) -> IndexEntry:
        """Return the stored entry of `file`, after checking its size.

        The hash is not checked, since that would download every previous release.
        """
        with self.storage.fetch_file(get_entry_path(file)) as path:
            entry = read_versioned_json(path, IndexEntry, FORMAT_VERSION)
        if not entry:
            raise UnverifiedArtifactError(f"{get_entry_path(file)} is corrupted")
        if entry.file != file or entry.path not in self.files:
            raise UnverifiedArtifactError("the file is missing")
        if self.files[entry.path].size != entry.size:
            raise UnverifiedArtifactError("its size differs from the published size")
        return entry

    def save_cache(self) -> None:
        content = msgspec.json.encode(_ScanCache(artifacts=dict(sorted(self.artifacts.items()))))
        if content != self._saved_cache_content:
            self.storage.write_bytes(SCAN_CACHE_FILENAME, content)
            self._saved_cache_content = content
