"""The index entry of one artifact. Unlike a manifest, an entry has no build details."""

import hashlib
import json
import tarfile
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from packaging.utils import parse_sdist_filename, parse_wheel_filename
lazy from rattler import IndexJson

from manybuild.artifacts.manifest import Manifest
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.index import layout
from manybuild.package import naming, wheel_file

FORMAT_VERSION = 1
METADATA_SUFFIX = ".metadata"  # PEP 658 appends this to the wheel's URL.
CONTENT_MISMATCH_REASON = "its size or SHA-256 does not match its manifest"

# Validated because they are read from other hosts' files, and used as output paths.
_FileName = Annotated[str, Meta(pattern=r"^\w[\w.+!-]*\Z")]
_ListingPath = Annotated[str, Meta(pattern=r"^\w[\w.-]*(/\w[\w.-]*){0,2}\Z")]


class IndexEntry(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    file: _FileName
    sha256: str
    size: int
    listing: _ListingPath  # The directory of the page that lists it.
    requires_python: str | None = None
    metadata_sha256: str | None = None
    conda: dict[str, Any] | None = None  # Its record in repodata.json.

    @property
    def path(self) -> str:
        """The path from the storage root: in the channel for a conda package, else `file`."""
        return f"{self.listing}/{self.file}" if self.conda else self.file


class UnverifiedArtifactError(Exception):
    """A file cannot be listed in an index. The message is the reason."""


def create_index_entry(path: Path, manifest: Manifest) -> IndexEntry:
    """Return the index entry of `path`.

    Raise `UnverifiedArtifactError` unless `path` has the size and hash that `manifest` records.
    """
    artifact = manifest.artifact
    kind = naming.get_artifact_kind(artifact.file)
    if not path.is_file():
        raise UnverifiedArtifactError("the file is missing")
    # conda's explicit lock files are still keyed by MD5.
    algorithms = ["sha256", "md5"] if kind == ArtifactKind.CONDA else ["sha256"]
    if path.stat().st_size != artifact.size:
        raise UnverifiedArtifactError(CONTENT_MISMATCH_REASON)
    hashes = _compute_hashes(path, algorithms)
    if hashes["sha256"] != artifact.sha256:
        raise UnverifiedArtifactError(CONTENT_MISMATCH_REASON)
    fields: dict[str, Any] = {
        "file": artifact.file,
        "sha256": artifact.sha256,
        "size": artifact.size,
        "listing": layout.ARCHIVES_DIRECTORY,
    }
    try:
        if kind == ArtifactKind.WHEEL:
            fields |= _get_wheel_fields(path, manifest)
        elif kind == ArtifactKind.SDIST:
            fields |= _get_sdist_fields(path)
        elif kind == ArtifactKind.CONDA:
            record = _read_conda_record(path) | hashes | {"size": artifact.size}
            fields |= {
                "listing": f"{layout.CONDA_CHANNEL_DIRECTORY}/{record['subdir']}",
                "conda": record,
            }
        return msgspec.convert(fields, IndexEntry)
    except Exception as error:  # zipfile, tarfile, zlib and rattler share no base class.
        raise UnverifiedArtifactError(f"it cannot be read: {error!r}") from None


def _compute_hashes(path: Path, algorithms: list[str]) -> dict[str, str]:
    hashers = [hashlib.new(name, usedforsecurity=False) for name in algorithms]
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            for hasher in hashers:
                hasher.update(chunk)
    return {hasher.name: hasher.hexdigest() for hasher in hashers}


def _get_wheel_fields(path: Path, manifest: Manifest) -> dict[str, object]:
    metadata = wheel_file.read_wheel_metadata(path)
    index_path = layout.get_pip_index_path(
        manifest.recipe["label"], manifest.recipe["package"]["naming"]
    )
    return {
        "listing": f"{index_path}/{parse_wheel_filename(manifest.artifact.file)[0]}",
        "requires_python": _parse_requires_python(metadata),
        "metadata_sha256": hashlib.sha256(metadata).hexdigest(),
    }


def _get_sdist_fields(path: Path) -> dict[str, object]:
    """Return the entry fields of the sdist at `path`, which is listed in the unlabelled index."""
    with tarfile.open(path) as archive:
        file = archive.extractfile(f"{path.name.removesuffix('.tar.gz')}/PKG-INFO")
        metadata = file.read() if file else b""
    return {
        "listing": f"{layout.get_pip_index_path('', 'local')}/{parse_sdist_filename(path.name)[0]}",
        "requires_python": _parse_requires_python(metadata),
    }


def _parse_requires_python(metadata: bytes) -> str | None:
    value = BytesHeaderParser().parsebytes(metadata).get("Requires-Python", "")
    return " ".join(str(value).split()) or None


def _read_conda_record(path: Path) -> dict[str, Any]:
    return dict(json.loads(IndexJson.from_package_archive(path).to_json()))
