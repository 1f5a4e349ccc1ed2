"""The builds in an output directory, their origins, and the selection of the current origin."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct
from packaging.version import Version

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.manifest import Manifest, get_artifact_version
from manybuild.artifacts.matching import create_recipe_record
from manybuild.package import naming
from manybuild.plan.recipe import Recipe
from manybuild.project import git
from manybuild.project.metadata import ProjectMetadata
from manybuild.project.snapshot import Sources

_TAG_PREFIX = re.compile(r"^.*[-_/@](?=v?\d+\.\d)")  # As in mylib-v1.0 or release/1.0.


class BuildOrigin(Struct, frozen=True, kw_only=True):
    """The source revision and the package version of a build."""

    commit: str | None
    sources_sha256: str
    dirty: bool
    tags: str | None
    # None if the recipe sets package.version, which may differ between variants.
    version: Version | None

    def __str__(self) -> str:
        parts = [
            f"version {self.version}" if self.version else None,
            self.commit and f"commit {self.commit[:10]}",
            f"{'dirty sources' if self.dirty else 'sources'} {self.sources_sha256[:10]}",
        ]
        return ", ".join(filter(None, parts))

    def has_same_version(self, other: BuildOrigin) -> bool:
        return None in (self.version, other.version) or self.version == other.version

    def has_same_sources(self, other: BuildOrigin) -> bool:
        return (self.commit, self.sources_sha256) == (other.commit, other.sources_sha256)


class BuildArtifacts(Struct, frozen=True):
    """The artifacts that one build of a variant produced."""

    manifests: list[Manifest]
    origin: BuildOrigin

    @property
    def first_manifest(self) -> Manifest:
        return self.manifests[0]


def find_builds(output_directory: Path, project: ProjectMetadata) -> list[BuildArtifacts]:
    manifests_by_build: dict[tuple[str, str], list[Manifest]] = {}
    for manifest in manifests.read_manifests(output_directory):
        # Without a declared name, the checkout's name is used, which differs between hosts.
        if project.name in (None, manifest.project):
            build_key = (manifest.builder_id, manifest.identity)
            manifests_by_build.setdefault(build_key, []).append(manifest)
    return [
        BuildArtifacts(build_manifests, _get_build_origin(build_manifests))
        for build_manifests in manifests_by_build.values()
    ]


def _get_build_origin(build_manifests: list[Manifest]) -> BuildOrigin:
    sources = build_manifests[0].sources
    uses_project_version = not build_manifests[0].recipe.get("package", {}).get("version")
    return BuildOrigin(
        commit=sources.commit,
        sources_sha256=sources.sha256,
        dirty=sources.dirty,
        tags=sources.tags,
        version=next(filter(None, map(get_artifact_version, build_manifests)), None)
        if uses_project_version
        else None,
    )


def list_changed_settings(manifest: Manifest, recipe: Recipe) -> list[str]:
    """Return the settings that differ between `manifest` and `recipe`.

    Only names are returned, since a value may be a secret.
    """
    current_record = msgspec.json.decode(msgspec.json.encode(create_recipe_record(recipe)))
    if manifest.recipe.get("build", {}).get("env") == recipe.build.env:  # Format 1 allows values.
        current_record["build"]["env"] = recipe.build.env
    return [
        f"{table}.{key}"
        for table in ("toolchain", "build", "package", "verify", "test")
        for key in {**current_record[table], **manifest.recipe.get(table, {})}
        if current_record[table].get(key) != manifest.recipe.get(table, {}).get(key)
    ]


class ProjectState:
    """The project's current sources and version, which a release must have been built from."""

    def __init__(self, metadata: ProjectMetadata, sources: Sources) -> None:
        self.metadata, self.sources = metadata, sources
        tags = git.list_head_tags(sources.root) if sources.head else []
        versions = (naming.try_parse_version(_TAG_PREFIX.sub("", tag)) for tag in tags)
        self._tag_version = max(filter(None, versions), default=None)

    def select_origin(self, builds: Iterable[BuildArtifacts]) -> BuildOrigin | None:
        """Return the origin of `builds` that best matches the project, preferring high versions.

        Completeness is ignored: an older release must not be published instead of a partial one.
        """
        counts = Counter(build.origin for build in builds)
        return max(
            counts,
            key=lambda origin: (
                not self.describe_version_mismatch(origin),
                self.has_sources_of(origin),
                origin.dirty == bool(self.sources.modified_files),
                origin.version or Version("0.dev0"),
                counts[origin],
            ),
            default=None,
        )

    def has_sources_of(self, origin: BuildOrigin) -> bool:
        return origin.sources_sha256 == self.sources.digest

    def describe_version_mismatch(self, origin: BuildOrigin) -> str | None:
        """Describe how the project's commit or version differs from `origin`; None if equal."""
        head, declared_version = self.sources.head, naming.try_parse_version(self.metadata.version)
        if head and origin.commit != head.commit:
            return f"the project is at commit {head.commit[:10]}"
        if not origin.version:
            return None
        built_version = _strip_dev_segment(origin.version)
        if declared_version:
            is_current = built_version == _strip_dev_segment(declared_version)
            return None if is_current else f"the project is at version {declared_version}"
        # The build may have computed its version from tags. A tag for that version confirms it.
        is_confirmed = self._tag_version and built_version == _strip_dev_segment(self._tag_version)
        if head and origin.tags not in (None, head.tags) and not is_confirmed:
            return "the git tags, which can determine the version, have changed since the build"
        return None


def _strip_dev_segment(version: Version) -> str:
    return re.sub(r"\.dev\d+", "", str(version))
