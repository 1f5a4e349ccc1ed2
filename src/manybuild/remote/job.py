"""Receive the progress, logs and artifacts of variants that a remote builder builds."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import structs

from manybuild.artifacts.manifest import Manifest
from manybuild.artifacts.matching import matches_recipe
from manybuild.build import failure, preflight, recording
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.results import VariantOutcome, VariantStatus
from manybuild.build.session import BuildSession
from manybuild.build.tracker import VariantTracker
from manybuild.errors import Finding, ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.remote.builder_connection import BuilderConnection
from manybuild.remote.protocol import (
    ArtifactChunk,
    CountsUpdate,
    LogChunk,
    Notice,
    ProfileData,
    ResultUpdate,
    StepUpdate,
    VariantMessage,
)
from manybuild.util.files import hash_file, remove_tree


class RemoteJob:
    """The variants assigned to one builder.

    A job contains complete wheel reuse groups, and may be started more than once.
    """

    def __init__(
        self, variants: Sequence[VariantTracker], session: BuildSession, output: OutputDirectory
    ) -> None:
        self.recipes = [tracker.recipe for tracker in variants]
        self._trackers = {tracker.recipe.id: tracker for tracker in variants}
        self._session, self._output = session, output
        self._logs = {recipe.id: recording.open_log(recipe, output) for recipe in self.recipes}
        # Results of variants that reuse a wheel, deferred until the wheel's variant finishes.
        self._deferred_results: list[ResultUpdate] = []
        self._attempt_locations: list[str] = []
        if not session.checkout.is_remote:
            for tracker in variants:
                try:
                    preflight.check_project(tracker.recipe, session)
                except ManybuildError as error:
                    self._fail_variant(tracker, error)

    def list_unfinished(self) -> list[VariantTracker]:
        return [tracker for tracker in self._trackers.values() if not tracker.result]

    def report_image_pull(self) -> None:
        for tracker in self.list_unfinished():
            tracker.reset_progress("pull")

    def start_attempt(
        self,
        send: Callable[[bytes], None],
        location: str,
        *,
        environ: Mapping[str, str],
        jobs: int | None,
        shared_cache_url: str = "",
    ) -> None:
        """Request the unfinished variants from a new builder, whose input is written by `send`.

        `location` is "on worker NAME" or "in IMAGE".
        """
        self._deferred_results.clear()
        for tracker in self.list_unfinished():
            tracker.reset_progress("waiting")
            remove_tree(self._session.stash_directory / tracker.recipe.id)
            log = self._logs[tracker.recipe.id]
            log.path.write_bytes(b"")  # An aborted attempt's output would cause a wrong diagnosis.
            for previous_location in self._attempt_locations:
                log.write_line(f"manybuild: the attempt {previous_location} did not finish")
            log.write_line(f"manybuild: building {location}")
        self._attempt_locations.append(location)
        # Without its finished members, a wheel reuse group would produce a different wheel.
        reuse_keys = {t.recipe.compute_wheel_reuse_key() for t in self.list_unfinished()}
        self._connection = BuilderConnection(self._session, send)
        self._connection.send_build_request(
            "configure" if self._session.options.configure_only else "build",
            [recipe for recipe in self.recipes if recipe.compute_wheel_reuse_key() in reuse_keys],
            project=self._output.project_name,
            environ=environ,
            jobs=jobs,
            shared_cache_url=shared_cache_url,
        )

    def receive_data(self, data: bytes) -> list[str]:
        """Process `data` from the builder's stream, and return the notices that it contains."""
        notices = []
        for message, payload in self._connection.receive_data(data):
            if isinstance(message, Notice):
                notices.append(f"{self._attempt_locations[-1]}: {message.text}")
            elif isinstance(message, ProfileData):
                clock_offset = time.monotonic() - message.monotonic_time
                self._session.compile_service.records.extend(
                    record.shift_start_times(clock_offset) for record in message.records
                )
            elif isinstance(message, VariantMessage):
                self._handle_variant_message(message, payload)
        return notices

    def fail_unfinished(self, error: ManybuildError) -> None:
        """Fail the unfinished variants with `error`, when the builder will not be restarted."""
        for tracker in self._trackers.values():
            if not tracker.result:  # Each failure can also finish variants that reuse its wheel.
                self._fail_variant(tracker, error)

    def _handle_variant_message(self, message: VariantMessage, payload: bytes) -> None:
        tracker = self._trackers[message.variant_id]
        if tracker.result:
            return
        match message:
            case StepUpdate():
                tracker.start_step(message.name, age_seconds=message.age_seconds)
            case CountsUpdate():
                tracker.update_counts(message.counts)
            case LogChunk():
                _append_bytes(tracker.log_path, payload)
            case ArtifactChunk():
                partial_path = self._get_partial_path(tracker.recipe, message.artifact_index)
                _append_bytes(partial_path, payload)
            case ResultUpdate():
                self._apply_result(message)

    def _get_partial_path(self, recipe: Recipe, artifact_index: int) -> Path:
        return self._session.stash_directory / recipe.id / f"part-{artifact_index}"

    def _apply_result(self, update: ResultUpdate) -> None:
        tracker = self._trackers[update.variant_id]
        if not update.reused_from:
            outcome = self._import_outcome(tracker.recipe, update)
        elif builder_result := self._trackers[update.reused_from].result:
            outcome = builder_result.share_outcome()
        else:
            self._deferred_results.append(update)
            return
        self._finish_variant(tracker, outcome, update.seconds)

    def _import_outcome(self, recipe: Recipe, update: ResultUpdate) -> VariantOutcome:
        """Publish the artifacts of `update`, and add the findings that require the checkout."""
        session = self._session
        findings = [self._adjust_line_number(finding) for finding in update.findings]
        if update.error:
            findings = [failure.diagnose_ignored_file(f, session) or f for f in findings]
        artifacts = []
        if update.status == VariantStatus.BUILT:
            try:
                verified_artifacts = self._verify_artifacts(recipe, update.manifests)
                artifacts = self._output.publish_artifacts(verified_artifacts)
            except (ManybuildError, OSError) as error:
                return failure.diagnose_failure(recipe, error, self._logs[recipe.id], session)
        outcome = VariantOutcome(
            artifacts=tuple(artifacts), error=update.error, findings=tuple(findings)
        )
        return failure.add_submodule_finding(outcome, recipe, session)

    def _adjust_line_number(self, finding: Finding) -> Finding:
        """Offset the line number of `finding` by the local log's header: one line per attempt."""
        return structs.replace(
            finding, line=finding.line and finding.line + len(self._attempt_locations)
        )

    def _verify_artifacts(self, recipe: Recipe, manifests: list[Manifest]) -> dict[Path, Manifest]:
        artifacts = {}
        for artifact_index, manifest in enumerate(manifests):
            partial_path = self._get_partial_path(recipe, artifact_index)
            name = manifest.artifact.file
            is_expected = (
                matches_recipe(manifest, recipe)
                and manifest.sources.sha256 == self._session.sources.digest
                and Path(name).name == name
            )
            if not is_expected:
                raise ManybuildError(f"{name!r} does not match the build request for {recipe.id}")
            if not partial_path.exists() or hash_file(partial_path) != manifest.artifact.sha256:
                raise ManybuildError(f"{name} was corrupted in transfer", "Rerun the build.")
            artifacts[partial_path.replace(partial_path.with_name(name))] = manifest
        if not manifests or {path.name for path in artifacts} != set(manifests[0].sibling_files):
            raise ManybuildError(
                f"the builder did not send every artifact of {recipe.id}", "Rerun the build."
            )
        return artifacts

    def _fail_variant(self, tracker: VariantTracker, error: ManybuildError) -> None:
        recipe = tracker.recipe
        outcome = failure.diagnose_failure(recipe, error, self._logs[recipe.id], self._session)
        self._finish_variant(tracker, outcome)

    def _finish_variant(
        self, tracker: VariantTracker, outcome: VariantOutcome, seconds: float | None = None
    ) -> None:
        tracker.finish_variant(outcome, self._session.success_status, seconds)
        deferred_results, self._deferred_results = self._deferred_results, []
        for update in deferred_results:
            self._handle_variant_message(update, b"")


def _append_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)
