"""Schedule a matrix: skip the up-to-date variants, and assign the others to executors."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from manybuild.artifacts.manifest import SUFFIX, read_manifest
from manybuild.build.artifact_store import ArtifactStore
from manybuild.build.events import BuildEvent, BuildStarted, EventHandler, VariantFinished
from manybuild.build.executor import Executor
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.results import VariantOutcome, VariantResult, VariantStatus
from manybuild.build.session import BuildSession
from manybuild.build.tracker import VariantTracker
from manybuild.build.up_to_date import UpToDateChecker
from manybuild.build.wheel_reuse import group_by_reuse_key
from manybuild.errors import ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.util import process

_logger = logging.getLogger(__name__)

_UPLOAD_THREAD_COUNT = 4


class Scheduler:
    def __init__(
        self,
        session: BuildSession,
        output: OutputDirectory,
        executors: Sequence[Executor],
        artifact_store: ArtifactStore | None = None,
    ) -> None:
        """Each variant is built by the first of `executors` that accepts it.

        The executors run one after another, since each may use all of the host's cores.
        """
        self._session, self._output = session, output
        self._executors, self._artifact_store = executors, artifact_store

    def run_variants(
        self, recipes: Sequence[Recipe], on_event: EventHandler
    ) -> list[VariantResult]:
        """Return the result of each of `recipes`. Any thread may call `on_event`."""
        uploads: list[Future[None]] = []

        def handle_event(event: BuildEvent) -> None:
            result = event.result if isinstance(event, VariantFinished) else None
            if result and result.error and not self._session.options.configure_only:
                self._output.remove_stale_manifests(result.recipe, self._session)
            on_event(event)
            if result and result.artifacts and not result.error and self._artifact_store:
                uploads.append(upload_pool.submit(_upload_result, result, self._artifact_store))

        trackers = {
            recipe.id: VariantTracker(recipe, self._output.get_log_path(recipe.id), handle_event)
            for recipe in recipes
        }
        on_event(BuildStarted(tuple(recipes)))
        assignments = self._assign_executors(recipes)
        if self._artifact_store:  # The store's keys are recipe identities.
            for executor, assigned_recipes in assignments:
                executor.prefetch_inputs(assigned_recipes)
        # Uploads must not block a build, or a remote builder's stream.
        with process.open_thread_pool(_UPLOAD_THREAD_COUNT) as upload_pool:
            self._finish_up_to_date(trackers)
            for executor, assigned_recipes in assignments:
                stale_ids = [r.id for r in assigned_recipes if not trackers[r.id].result]
                if stale_ids:
                    _logger.info("%s executor: building %s", executor.name, ", ".join(stale_ids))
                    stale_variants = [trackers[variant_id] for variant_id in stale_ids]
                    executor.build_variants(stale_variants, self._session, self._output)
            for upload in uploads:
                upload.result()
        return [tracker.result for tracker in trackers.values() if tracker.result]

    def _assign_executors(self, recipes: Sequence[Recipe]) -> list[tuple[Executor, list[Recipe]]]:
        assignments: list[tuple[Executor, list[Recipe]]] = [(e, []) for e in self._executors]
        for recipe in recipes:
            candidates = (
                queue for executor, queue in assignments if executor.accepts_recipe(recipe)
            )
            if (queue := next(candidates, None)) is None:
                raise ValueError(f"no executor accepts variant {recipe.id}")
            queue.append(recipe)
        return assignments

    def _finish_up_to_date(self, trackers: dict[str, VariantTracker]) -> None:
        checker = UpToDateChecker(self._session, self._output, self._artifact_store)
        reuse_groups = group_by_reuse_key(tracker.recipe for tracker in trackers.values())
        with process.open_thread_pool(self._session.compile_service.job_pool.max_variants) as pool:
            manifests_by_id = {
                variant_id: manifest
                for group_manifests in pool.map(checker.find_current_manifests, reuse_groups)
                for variant_id, manifest in group_manifests.items()
            }
        for variant_id, tracker in trackers.items():
            if manifest := manifests_by_id.get(variant_id):
                artifacts = tuple(self._output.path / name for name in manifest.sibling_files)
                outcome = VariantOutcome(artifacts=artifacts)
                tracker.finish_variant(outcome, VariantStatus.UP_TO_DATE)


def _upload_result(result: VariantResult, artifact_store: ArtifactStore) -> None:
    manifests = (read_manifest(Path(f"{path}{SUFFIX}")) for path in result.artifacts)
    try:
        artifact_store.upload_artifacts(result.recipe, list(filter(None, manifests)))
    except ManybuildError:  # For example, the variant's image exists only on a cluster worker.
        _logger.info("%s: not uploaded, as this host cannot hash its inputs", result.recipe.id)
