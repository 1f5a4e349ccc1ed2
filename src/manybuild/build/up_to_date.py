"""Find the variants with up-to-date artifacts in the output directory or the artifact store."""

import logging
from collections.abc import Mapping, Sequence

from manybuild.artifacts.manifest import Manifest
from manybuild.artifacts.matching import create_source_record, matches_recipe
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.build.artifact_store import ArtifactStore
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.session import BuildSession
from manybuild.errors import ManybuildError
from manybuild.package import naming
from manybuild.package.wheel_file import is_wheel_compatible
from manybuild.plan.recipe import Recipe
from manybuild.util.variant_log import VariantLog

_logger = logging.getLogger(__name__)


class UpToDateChecker:
    def __init__(
        self, session: BuildSession, output: OutputDirectory, artifact_store: ArtifactStore | None
    ) -> None:
        self._session, self._output, self._artifact_store = session, output, artifact_store
        self._source_record = create_source_record(session.sources)
        self._fetched_identities: set[str] = set()

    def find_current_manifests(self, members: Sequence[Recipe]) -> Mapping[str, Manifest]:
        """Return a manifest, by variant ID, for each of `members` that is up to date.

        `members` is one wheel reuse group.
        """
        manifests_by_id = {
            member.id: manifest for member in members if (manifest := self._find_manifest(member))
        }
        unbuilt_members = [member for member in members if member.id not in manifests_by_id]
        current_manifests = {}
        for variant_id, manifest in manifests_by_id.items():
            if any(
                is_wheel_compatible(file_name, member.interpreter_version)
                for file_name in manifest.sibling_files
                for member in unbuilt_members
            ):
                _logger.info("%s: rebuilding, to test its wheel on another Python", variant_id)
            else:
                self._record_up_to_date(variant_id, manifest)
                current_manifests[variant_id] = manifest
        return current_manifests

    def _record_up_to_date(self, variant_id: str, manifest: Manifest) -> None:
        self._output.refresh_up_to_date(manifest, self._source_record)
        is_fetched = manifest.identity in self._fetched_identities
        state = "is from the store" if is_fetched else "is up to date"
        _logger.info("%s: %s %s", variant_id, manifest.artifact.file, state)
        log_path = self._output.get_log_path(variant_id)
        if is_fetched or not log_path.exists():
            VariantLog(log_path).write_line(f"manybuild: {manifest.artifact.file} {state}")

    def _find_manifest(self, recipe: Recipe) -> Manifest | None:
        options = self._session.options
        if options.configure_only or options.verify_cache:
            option_name = "--configure-only" if options.configure_only else "--verify-cache"
            _logger.info("%s: %s ignores existing artifacts", recipe.id, option_name)
            return None
        try:
            return self._find_local_manifest(recipe) or self._download_from_store(recipe)
        except (ManybuildError, OSError) as error:  # The build reports the same error, redacted.
            _logger.info("%s: cannot hash its inputs: %s", recipe.id, type(error).__name__)
            return None

    def _find_local_manifest(self, recipe: Recipe) -> Manifest | None:
        previous_manifests = self._output.get_previous_manifests(recipe.id)
        if not previous_manifests:
            _logger.info("%s: no manifest in %s", recipe.id, self._output.path)
        for manifest in {m.identity: m for m in previous_manifests}.values():
            reason = self._find_changed_input(recipe, manifest)
            if not reason and self._output.is_intact(manifest):
                return manifest
            reason = reason or "an artifact is missing or does not match its SHA-256"
            _logger.info("%s: %s is out of date: %s", recipe.id, manifest.artifact.file, reason)
        return None

    def _download_from_store(self, recipe: Recipe) -> Manifest | None:
        if not self._artifact_store:
            return None
        manifest = self._artifact_store.download_artifacts(
            recipe, lambda candidate: not self._find_changed_input(recipe, candidate)
        )
        if manifest:
            self._fetched_identities.add(manifest.identity)
        else:
            _logger.info("%s: the artifact store has no usable entry", recipe.id)
        return manifest

    def _find_changed_input(self, recipe: Recipe, manifest: Manifest) -> str | None:
        """Describe an input of `recipe` that differs from those in `manifest`, or return None."""
        builder_recipe = self._output.recipes_by_id.get(manifest.builder_id)
        if not builder_recipe:
            return f"{manifest.builder_id}, which built it, is not in the matrix"
        if not matches_recipe(manifest, recipe):
            return "the variant's settings changed"
        if (
            builder_recipe.id != recipe.id
            and builder_recipe.compute_wheel_reuse_key() != recipe.compute_wheel_reuse_key()
        ):
            return f"the settings differ from those of {builder_recipe.id}, which built it"
        # An archive records in its BUILD-INFO.json whether the sources were dirty.
        has_archive = ArtifactKind.ARCHIVE in map(naming.get_artifact_kind, manifest.sibling_files)
        if has_archive and manifest.sources.dirty != self._source_record.dirty:
            return "the dirty state of the work tree changed"
        identity = self._session.compute_identity(
            builder_recipe, manifest.backend_requires, manifest.external_paths or ()
        )
        if identity == manifest.identity:
            return None
        return self._explain_identity_change(builder_recipe, manifest)

    def _explain_identity_change(self, recipe: Recipe, manifest: Manifest) -> str:
        session, recorded_sources, sources = self._session, manifest.sources, self._source_record
        if recorded_sources.sha256 != sources.sha256:
            return "the sources changed"
        if (recorded_sources.commit, recorded_sources.tags) != (sources.commit, sources.tags):
            return "the git commit or its tags changed"
        if manifest.toolchain != session.describe_toolchain(recipe):
            return "the toolchain changed"
        pins = session.list_python_pins(recipe, manifest.backend_requires)
        if manifest.build_requirements != pins:
            return "the versions of the build requirements changed"
        return "an external file, an environment variable, the timestamp or manybuild changed"
