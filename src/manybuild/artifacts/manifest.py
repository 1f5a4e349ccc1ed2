"""The manifest: a sidecar file that records an artifact's build inputs and hash."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType, field
from packaging.version import Version

from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.package import naming
from manybuild.package.provenance import BundledLibrary
from manybuild.project.output_filter import MANIFEST_SUFFIX
from manybuild.util.versioned_file import read_versioned_json, write_json
from manybuild.verify.test_result import TestResult

FORMAT_VERSION = 1
SUFFIX = MANIFEST_SUFFIX
SDIST_TEST = "wheel-from-sdist"


class ArtifactRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str
    sha256: str
    size: int
    # Uncompressed bytes by category, as `inspect` reports them.
    size_breakdown: dict[str, int] = field(name="space", default={})
    bundled: list[BundledLibrary] = []


class SourceRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sha256: str
    commit: str | None
    dirty: bool
    tags: str | None = None  # A hash of the tags in the commit's history.
    modified_files: list[str] = []  # The first files that differ from the commit.
    modified_count: int = 0


class TestRecord(Struct, frozen=True, kw_only=True):
    variant: str
    name: str
    result: str  # A TestResult. A manifest with another value must still be readable.
    seconds: float


def get_worst_result(results: Container[str | None]) -> TestResult | None:
    """Return the worst of one test's `results` over a variant's artifacts, or None."""
    return next(
        (
            result
            for result in (TestResult.FAILED, TestResult.NOT_RUN, TestResult.PASSED)
            if result in results
        ),
        None,
    )


class Manifest(Struct, frozen=True, kw_only=True):
    """An artifact's provenance, as plain data that remains readable when `Recipe` changes."""

    version: int = FORMAT_VERSION
    manybuild: str
    project: str
    artifact: ArtifactRecord
    # The file names of all the variant's artifacts, including this one.
    sibling_files: list[str] = field(name="made_with")
    identity: str
    # Each covered variant's id and recipe hash. The variant that built it is first.
    variants: dict[str, str]
    recipe: dict[str, Any]
    sources: SourceRecord
    toolchain: dict[str, list[str]]
    # The requirements that the backend reported beyond the declared ones.
    backend_requires: list[str]
    build_requirements: list[str]
    tests: list[TestRecord]
    # Paths outside the checkout that the compilers or CMake used.
    external_paths: list[str] | UnsetType = UNSET
    created: float | UnsetType = UNSET  # The Unix time at which the build ended.
    # The number of sources that were compiled for each extension above the CPU baseline.
    instruction_sets: dict[str, int] | UnsetType = UNSET
    local: bool | UnsetType = UNSET  # True for the wheel of `build --local`.

    @property
    def builder_id(self) -> str:
        return next(iter(self.variants))


def get_artifact_version(manifest: Manifest) -> Version | None:
    """Return the version in the artifact's file name, excluding the label, or None."""
    file, label = manifest.artifact.file, manifest.recipe.get("label", "")
    kind = naming.get_artifact_kind(file)
    if kind == ArtifactKind.SDIST:
        return naming.try_parse_version(file.removesuffix(".tar.gz").partition("-")[2])
    parts = re.sub(r"-cp\d+t?(?=-[^-]+$)", "", file).split("-")
    if file.endswith(naming.DEBUG_SUFFIX) or len(parts) < 3:
        return None
    version_text = parts[1] if kind == ArtifactKind.WHEEL else parts[-2]
    if label and kind != ArtifactKind.CONDA and manifest.recipe["package"]["naming"] == "local":
        version_text = version_text[: -len(label) - 1]
    return naming.try_parse_version(version_text)


def read_manifest(path: Path) -> Manifest | None:
    """Return the manifest at `path`, or None if it is absent or corrupted.

    An artifact without a manifest is treated as unverified.
    """
    manifest = read_versioned_json(path, Manifest, FORMAT_VERSION)
    is_valid = manifest and manifest.variants and manifest.artifact.file + SUFFIX == path.name
    return manifest if is_valid else None


def list_manifest_paths(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"*{SUFFIX}"))


def read_manifests(directory: Path) -> list[Manifest]:
    """Return the valid manifests in `directory`, sorted by file name."""
    return list(filter(None, map(read_manifest, list_manifest_paths(directory))))


def write_manifest(directory: Path, manifest: Manifest) -> None:
    write_json(directory / (manifest.artifact.file + SUFFIX), manifest)
