"""Decide when a later build supersedes an artifact that has a different file name.

A rebuild can change a wheel's Python, ABI or platform tag but not its version. An installer selects
between both files by tag, and may select the older. The build of a discarded edit can even
have a higher version than the build of the commit.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

from manybuild.artifacts.manifest import Manifest
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.package import naming


class ArtifactOrigin(Struct, frozen=True, kw_only=True):
    """The manifest fields that determine whether one artifact supersedes another."""

    project: str
    arch: str | None
    release: str  # Equal for files that installers treat as the same package, version and build.
    variants: list[str]
    sources_sha256: str
    commit: str | None
    dirty: bool
    created: tuple[float, float]  # The manifest's timestamp, then the mtime as a tiebreaker.

    @classmethod
    def from_manifest(cls, manifest: Manifest, mtime: float = 0) -> ArtifactOrigin:
        return cls(
            project=manifest.project,
            arch=manifest.recipe.get("arch"),
            release=_get_release_name(manifest.artifact.file),
            variants=list(manifest.variants),
            sources_sha256=manifest.sources.sha256,
            commit=manifest.sources.commit,
            dirty=manifest.sources.dirty,
            created=(manifest.created or 0, mtime),
        )

    def supersedes(self, older: ArtifactOrigin) -> bool:
        if self.arch != older.arch or set(self.variants).isdisjoint(older.variants):
            return False
        if self.sources_sha256 == older.sources_sha256:
            if self.created[0] and self.created[0] == older.created[0]:
                return False  # One build creates a conda package for each range of Pythons.
            # A shared wheel is retained while one of its variants has no other wheel.
            return self.release == older.release and set(older.variants) <= set(self.variants)
        has_same_commit = (self.project, self.commit) == (older.project, older.commit)
        return self.release == older.release or (has_same_commit and older.dirty and not self.dirty)


def find_superseded(origins: Mapping[str, ArtifactOrigin]) -> dict[str, str]:
    """Map each superseded file name among the keys of `origins` to the file that replaces it."""
    replacements: dict[str, str] = {}
    current_files: dict[str, list[str]] = {}  # File names by variant.
    for file in sorted(origins, key=lambda file: (origins[file].created, file), reverse=True):
        origin = origins[file]
        groups = [current_files.setdefault(variant, []) for variant in origin.variants]
        newer_files = (
            other for group in groups for other in group if origins[other].supersedes(origin)
        )
        if replacement := next(newer_files, None):
            replacements[file] = replacement
        else:
            for group in groups:
                group.append(file)
    return replacements


def _get_release_name(file: str) -> str:
    """Return `file` without its compatibility tags."""
    match naming.get_artifact_kind(file):
        case ArtifactKind.WHEEL:
            return f"{file.rsplit('-', 3)[0]}.whl"
        case ArtifactKind.SDIST:
            return file
        case ArtifactKind.CONDA:  # The build string ends with the build number.
            return re.sub(r"-[^-]*?(\d*\.conda)$", r"-\1", file)
        case _:  # A debug archive has the tags of the artifact that it belongs to.
            suffix = naming.DEBUG_SUFFIX if file.endswith(naming.DEBUG_SUFFIX) else ".tar.gz"
            return re.sub(r"(-(cp|py)\d[\w.]*(-cp\d+t?|-abi3[\w.]*|-none)?)?-[^-]+$", suffix, file)
