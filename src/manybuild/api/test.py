"""Run the GPU tests of artifacts that were built on another host."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from manybuild.api.events import Notice, ignore_event
from manybuild.api.plan import MatrixSelection, PlanOptions, freeze_sequences, plan_matrix
from manybuild.api.session import (
    create_locked_environments,
    create_notifier,
    get_project_name,
    open_run,
)
from manybuild.build.gpu_stage import GpuTestResult, run_variant_gpu_test
from manybuild.build.open_session import open_session
from manybuild.build.options import BuildOptions
from manybuild.build.output_directory import OutputDirectory
from manybuild.config.ci import to_string_tuple
from manybuild.errors import UsageError
from manybuild.plan.recipe import Recipe
from manybuild.plan.resolve import Variant
from manybuild.util.files import open_atomic
from manybuild.util.process import Cancellation


class GpuTestOptions(Struct, frozen=True, kw_only=True):
    output_directory: str | Path | None = None  # The default is the project's `dist` directory.
    runner_labels: Sequence[str] = ()  # Select only the variants with this `ci.gpu-runner`.
    # The directory to which the updated manifests and the logs are copied.
    results_directory: str | Path | None = None

    def __post_init__(self) -> None:
        freeze_sequences(self, "runner_labels")


class GpuTestFinished(Struct, frozen=True):
    result: GpuTestResult


def run_gpu_tests(
    plan_options: PlanOptions | None = None,
    options: GpuTestOptions | None = None,
    *,
    on_event: Callable[[GpuTestFinished | Notice], None] = ignore_event,
    cancellation: Cancellation | None = None,
) -> tuple[GpuTestResult, ...]:
    """Run `test.gpu-command` for the selected variants, and record each result in its manifests.

    A failed test is part of the result. Raise `UsageError` if no variant has a GPU test.
    """
    plan_options, options = plan_options or PlanOptions(), options or GpuTestOptions()
    build_options = BuildOptions(output_directory=options.output_directory)
    results = []
    with open_run(on_event, cancellation) as send_event:
        selection = plan_matrix(plan_options, on_event=send_event)
        recipes = _select_recipes(selection, options, is_shard=bool(plan_options.shard))
        with open_session(
            selection.project,
            selection.metadata,
            recipes,
            create_locked_environments(selection),
            build_options,
            on_notice=create_notifier(send_event),
        ) as session:
            output = OutputDirectory(
                selection.project.get_output_directory(build_options.output_directory),
                get_project_name(selection),
                {variant.recipe.id: variant.recipe for variant in selection.full_plan.variants},
            )
            for recipe in recipes:  # One at a time, as a test may use all GPU memory.
                results.append(result := run_variant_gpu_test(recipe, session, output))
                send_event(GpuTestFinished(result))
    if options.results_directory:
        _copy_results(results, output.path, Path(options.results_directory))
    return tuple(results)


def _select_recipes(
    selection: MatrixSelection, options: GpuTestOptions, *, is_shard: bool
) -> list[Recipe]:
    def has_matching_test(variant: Variant) -> bool:
        matches_runner = options.runner_labels in ((), to_string_tuple(variant.ci.gpu_runner))
        return variant.recipe.has_gpu_test and matches_runner

    recipes = [
        variant.recipe for variant in selection.selected_plan.variants if has_matching_test(variant)
    ]
    # A shard may be empty while other shards have tests.
    if recipes or (is_shard and any(map(has_matching_test, selection.full_plan.variants))):
        return recipes
    suffix = " on that runner" if options.runner_labels else ""
    raise UsageError(
        f"no selected variant has a GPU test{suffix}",
        "This command runs test.gpu-command for CUDA and ROCm variants. "
        "All other tests run in manybuild build.",
    )


def _copy_results(
    results: Sequence[GpuTestResult], output_directory: Path, results_directory: Path
) -> None:
    for result in results:
        for path in (*result.manifest_paths, result.log_path):
            target_path = results_directory / path.relative_to(output_directory)
            with open_atomic(target_path) as temporary_path:
                shutil.copyfile(path, temporary_path)
