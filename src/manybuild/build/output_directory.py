"""The output directory, to which each artifact and its manifest are published atomically."""

import shutil
import threading
from collections.abc import Mapping
from pathlib import Path

from msgspec import UNSET, structs

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.build_record import get_table_path
from manybuild.artifacts.manifest import SUFFIX, Manifest, SourceRecord
from manybuild.artifacts.matching import matches_recipe
from manybuild.artifacts.supersession import ArtifactOrigin
from manybuild.build.session import BuildSession
from manybuild.errors import create_diagnosed_error
from manybuild.package import naming
from manybuild.package.staging import get_nightly_timestamp
from manybuild.plan.recipe import Recipe
from manybuild.project.output_filter import LOCAL_DIRECTORY
from manybuild.util.files import hash_file, open_atomic


def list_artifacts(directory: Path) -> list[Path]:
    return [path for suffix in naming.ARTIFACT_SUFFIXES for path in directory.glob(f"*{suffix}")]


def select_local_directory(output_directory: Path) -> Path:
    """Return a directory for `build --local` that contains no release artifacts or records."""
    has_release = get_table_path(output_directory).exists() or not all(
        (manifest := manifests.read_manifest(Path(f"{path}{SUFFIX}"))) and manifest.local
        for path in list_artifacts(output_directory)
    )
    return output_directory / LOCAL_DIRECTORY if has_release else output_directory


def _is_from_other_release(manifest: Manifest, recipe: Recipe, session: BuildSession) -> bool:
    declared_version, source_record = session.project.version, manifest.sources
    if naming.try_parse_version(recipe.package.version or declared_version):
        _, version = naming.resolve_name_and_version(
            None, declared_version, recipe, get_nightly_timestamp(session.epoch)
        )
        return manifests.get_artifact_version(manifest) not in (
            None,
            naming.try_parse_version(version),
        )
    # The version is known only after a build. In that case `publish` identifies a release by its
    # commit.
    commit = session.sources.head and session.sources.head.commit
    have_sources_changed = (source_record.commit, source_record.sha256) != (
        commit,
        session.sources.digest,
    )
    return bool(source_record.commit and not source_record.dirty and have_sources_changed)


class OutputDirectory:
    def __init__(
        self,
        directory: Path,
        project_name: str,
        recipes_by_id: Mapping[str, Recipe],
        *,
        is_local: bool = False,
    ) -> None:
        self.path = directory
        self.is_local = is_local
        self.project_name = project_name
        self.recipes_by_id = recipes_by_id  # The full matrix, including unselected variants.
        self._lock = threading.Lock()
        self._manifests_by_variant: dict[str, list[Manifest]] = {}
        for manifest in manifests.read_manifests(directory):
            if manifest.project == project_name:
                self._register_manifest(manifest)

    def _register_manifest(self, manifest: Manifest) -> None:
        for variant_id in manifest.variants:
            self._manifests_by_variant.setdefault(variant_id, []).append(manifest)

    def get_log_path(self, variant_id: str) -> Path:
        return self.path / "logs" / f"{variant_id}.log"

    def get_previous_manifests(self, variant_id: str) -> list[Manifest]:
        """Return the manifests that covered `variant_id` when this run began."""
        return self._manifests_by_variant.get(variant_id, [])

    def is_intact(self, manifest: Manifest) -> bool:
        """Return whether the artifact of `manifest` and its siblings still match their hashes."""
        hashes_by_file = {
            other.artifact.file: other.artifact.sha256
            for other in self.get_previous_manifests(manifest.builder_id)
            if other.identity == manifest.identity
        }
        paths = {name: self.path / name for name in manifest.sibling_files}
        return all(
            p.is_file() and hash_file(p) == hashes_by_file.get(name) for name, p in paths.items()
        )

    def remove_stale_manifests(self, recipe: Recipe, session: BuildSession) -> None:
        """Remove the manifests that could be mistaken for the result of `recipe`'s failed build.

        The manifests of other releases are retained.
        """
        previous_manifests = self.get_previous_manifests(recipe.id)
        retained_identities = {
            m.identity for m in previous_manifests if _is_from_other_release(m, recipe, session)
        }
        with self._lock:
            for manifest in previous_manifests:
                path = self.path / (manifest.artifact.file + SUFFIX)
                if (
                    manifest.identity not in retained_identities
                    and manifests.read_manifest(path) == manifest
                ):
                    path.unlink()

    def publish_artifacts(self, artifacts: Mapping[Path, Manifest]) -> list[Path]:
        with self._lock:
            for artifact, manifest in artifacts.items():
                if existing_manifest := manifests.read_manifest(
                    self.path / (artifact.name + SUFFIX)
                ):
                    self._reject_name_collision(existing_manifest, manifest)
            for artifact, manifest in artifacts.items():
                with open_atomic(self.path / artifact.name) as temporary_path:
                    shutil.move(artifact, temporary_path)
                    (self.path / (artifact.name + SUFFIX)).unlink(missing_ok=True)
                manifests.write_manifest(
                    self.path, structs.replace(manifest, local=self.is_local or UNSET)
                )
            for manifest in artifacts.values():
                self._remove_superseded(manifest)
        return [self.path / artifact.name for artifact in artifacts]

    def refresh_up_to_date(self, manifest: Manifest, sources: SourceRecord) -> None:
        """Record `sources` in `manifest` and its siblings, and remove superseded manifests.

        An edit of the configuration can change `sources.dirty` and leave the artifacts up to date.
        """
        with self._lock:
            for sibling in self.get_previous_manifests(manifest.builder_id):
                if sibling.identity == manifest.identity:
                    if sibling.sources != sources and (
                        stored_manifest := self._reread_manifest(sibling)
                    ):
                        manifests.write_manifest(
                            self.path, structs.replace(stored_manifest, sources=sources)
                        )
                    self._remove_superseded(sibling)

    def _reread_manifest(self, manifest: Manifest) -> Manifest | None:
        """Reload `manifest`. Return None if it was removed or another build replaced it."""
        stored_manifest = manifests.read_manifest(self.path / (manifest.artifact.file + SUFFIX))
        return (
            stored_manifest
            if stored_manifest and stored_manifest.identity == manifest.identity
            else None
        )

    def _remove_superseded(self, manifest: Manifest) -> None:
        for old_manifest in (
            old_manifest
            for variant_id in manifest.variants
            for old_manifest in self.get_previous_manifests(variant_id)
        ):
            if (
                old_manifest.artifact.file not in manifest.sibling_files
                and ArtifactOrigin.from_manifest(manifest).supersedes(
                    ArtifactOrigin.from_manifest(old_manifest)
                )
                and self._reread_manifest(old_manifest)
            ):
                (self.path / (old_manifest.artifact.file + SUFFIX)).unlink()

    def import_artifacts(self, artifacts: Mapping[Path, Manifest]) -> None:
        """Publish `artifacts` from another host, as if they had existed before this run."""
        self.publish_artifacts(artifacts)
        for manifest in artifacts.values():
            self._register_manifest(manifest)

    def _reject_name_collision(self, existing_manifest: Manifest, new_manifest: Manifest) -> None:
        owner_recipe = self.recipes_by_id.get(existing_manifest.builder_id)
        if (
            owner_recipe
            and matches_recipe(existing_manifest, owner_recipe)
            and owner_recipe.compute_wheel_reuse_key()
            != self.recipes_by_id[new_manifest.builder_id].compute_wheel_reuse_key()
        ):
            raise create_diagnosed_error(
                "name-collision",
                f"{new_manifest.builder_id} and {owner_recipe.id} have different settings, "
                f"and both produce {new_manifest.artifact.file}",
                "Use identical settings or distinct package.name values, or remove one variant.",
            )
