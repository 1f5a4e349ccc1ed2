"""Generate CI pipelines and the README's variant table, and record build times for sharding."""

import re
from enum import StrEnum
from pathlib import Path

from msgspec import Struct, structs

from manybuild.api import readme_table
from manybuild.api.events import Notice, NoticeHandler, ignore_event
from manybuild.api.plan import MatrixSelection, PlanOptions, plan_matrix_for_host
from manybuild.artifacts.build_record import read_record
from manybuild.ci import generated_file, github, gitlab, install_source, jenkins
from manybuild.ci.jobs import create_pipeline
from manybuild.ci.readme import list_install_rows
from manybuild.ci.repository_paths import RepositoryPaths, find_repository_paths
from manybuild.config.build_times import read_build_times, write_build_times
from manybuild.errors import UsageError, format_suggestion
from manybuild.plan.row import HostInfo
from manybuild.toolchain.lockfile import read_lockfile

_CI_SYSTEMS = {"github": github, "gitlab": gitlab, "jenkins": jenkins}
CI_FILE_KINDS = (*_CI_SYSTEMS, "readme")


class CiOptions(Struct, frozen=True, kw_only=True):
    kind: str  # One of `CI_FILE_KINDS`.
    plan: PlanOptions = PlanOptions()

    def __post_init__(self) -> None:
        if self.kind not in CI_FILE_KINDS:
            suggestion = format_suggestion(self.kind, CI_FILE_KINDS)
            raise UsageError(f"unknown CI file kind {self.kind!r}", suggestion)


class RenderedCiFile(Struct, frozen=True, kw_only=True):
    path: Path
    text: str


class CiFileStatus(StrEnum):
    UP_TO_DATE = "up to date"
    OUT_OF_DATE = "out of date"
    MISSING = "missing"
    WRITTEN = "written"


class CiFileResult(Struct, frozen=True, kw_only=True):
    path: Path
    status: CiFileStatus
    previous_text: str  # The content before the call.
    expected_text: str


class RecordedBuildTimes(Struct, frozen=True, kw_only=True):
    path: Path
    seconds: dict[str, int]  # The content of the file, by variant id.
    measured_variants: list[str]  # The ids whose times were read from the output directory.


def render_ci_file(options: CiOptions, *, on_event: NoticeHandler = ignore_event) -> RenderedCiFile:
    """Return the pipeline or the README table of `options.kind`, without writing it."""
    selection, repository_paths = _load_project(options.plan)
    path = _get_file_path(options.kind, selection, repository_paths)
    if options.kind == "readme":
        return RenderedCiFile(path=path, text=_render_variant_table(selection))
    current_text = generated_file.read_text(path)
    text = _render_pipeline(options.kind, selection, repository_paths, current_text, on_event)
    return RenderedCiFile(path=path, text=text)


def check_ci_files(
    options: CiOptions, *, on_event: NoticeHandler = ignore_event
) -> list[CiFileResult]:
    """Return the status of each file that `write_ci_files` would write."""
    return _compare_files(options, on_event, is_check=True)


def write_ci_files(
    options: CiOptions, *, on_event: NoticeHandler = ignore_event
) -> list[CiFileResult]:
    """Write the file of `options.kind`, and the README's table if its marker comments exist.

    Raise `UsageError` rather than replace a pipeline that was not generated for this project.
    """
    results = _compare_files(options, on_event, is_check=False)
    for index, result in enumerate(results):
        if result.status != CiFileStatus.UP_TO_DATE:
            generated_file.write_text(result.path, result.expected_text)
            results[index] = structs.replace(result, status=CiFileStatus.WRITTEN)
    return results


def record_build_times(
    options: PlanOptions | None = None, *, output_directory: str | Path | None = None
) -> RecordedBuildTimes:
    """Update manybuild.times from the records in `output_directory` (default: PROJECT/dist)."""
    options = options or PlanOptions()
    selection = _plan_for_ci(options)
    selection.project.require_config_directory("times", options.config_file)
    directory = Path(output_directory or selection.project.default_output_directory)
    records = (read_record(directory, recipe.id) for recipe in selection.recipes)
    # A failed build stopped early, so its duration is not representative.
    measured_seconds = {
        record.id: max(1, round(record.seconds))
        for record in records
        if record and record.seconds and not record.error
    }
    if not measured_seconds:
        raise UsageError(
            f"{directory} records no build of the selected variants",
            "Run manybuild build, or pass a pipeline's output directory with --output.",
        )
    merged_seconds = read_build_times(selection.times_file) | measured_seconds
    variant_ids = (variant.recipe.id for variant in selection.full_plan.variants)
    seconds_by_variant = {key: merged_seconds[key] for key in variant_ids if key in merged_seconds}
    write_build_times(selection.times_file, seconds_by_variant)
    return RecordedBuildTimes(
        path=selection.times_file,
        seconds=seconds_by_variant,
        measured_variants=list(measured_seconds),
    )


def _plan_for_ci(options: PlanOptions) -> MatrixSelection:
    if options.shard:
        raise UsageError("ci computes the shards, and does not accept --shard", "Set ci.shards.")
    if options.local:
        raise UsageError("ci plans for any runner, and does not accept the option `local`")
    # The output must not depend on this host, because other hosts verify it.
    return plan_matrix_for_host(options, HostInfo(arch="x86_64", local_variant_ids=frozenset()))


def _load_project(options: PlanOptions) -> tuple[MatrixSelection, RepositoryPaths]:
    if options.nightly:
        raise UsageError("ci does not accept the option `nightly`", "Set package.nightly.")
    selection = _plan_for_ci(options)
    return selection, find_repository_paths(
        selection.project,
        str(options.project),
        options.config_file,
        options.overrides,
        options.only,
        read_lockfile(selection.lock_file),
    )


def _compare_files(
    options: CiOptions, on_event: NoticeHandler, *, is_check: bool
) -> list[CiFileResult]:
    selection, repository_paths = _load_project(options.plan)
    results = []
    if options.kind != "readme":
        path = _get_file_path(options.kind, selection, repository_paths)
        current_text = generated_file.read_text(path)
        expected_text = _render_pipeline(
            options.kind, selection, repository_paths, current_text, on_event, is_check=is_check
        )
        header = expected_text.partition("\n")[0]
        if current_text.strip() and header not in current_text.splitlines():
            raise UsageError(
                f"{path} was not written by manybuild for this project",
                "Delete it, or choose another path with ci.files.",
            )
        results.append(_compare_text(path, current_text, expected_text))
    path = _get_file_path("readme", selection, repository_paths)
    current_text = generated_file.read_text(path)
    if options.kind == "readme" or readme_table.has_table_markers(current_text):
        table = _render_variant_table(selection)
        expected_text = readme_table.insert_table(table, current_text, path)
        results.append(_compare_text(path, current_text, expected_text))
    return results


def _compare_text(path: Path, current_text: str, expected_text: str) -> CiFileResult:
    if current_text.rstrip("\n") == expected_text.rstrip("\n"):
        status = CiFileStatus.UP_TO_DATE
    else:
        status = CiFileStatus.OUT_OF_DATE if current_text else CiFileStatus.MISSING
    return CiFileResult(
        path=path, status=status, previous_text=current_text, expected_text=expected_text
    )


def _get_file_path(
    kind: str, selection: MatrixSelection, repository_paths: RepositoryPaths
) -> Path:
    root = repository_paths.root
    configured_paths = selection.selected_plan.variants[0].ci.files
    location = selection.config.format_setting("ci.files", configured_paths)
    for key, name in configured_paths.items():
        if key not in CI_FILE_KINDS:
            suggestion = format_suggestion(key, CI_FILE_KINDS)
            raise UsageError(f"ci.files has the unknown key {key}", location, suggestion)
        if not name or not (root / name).resolve().is_relative_to(root):
            raise UsageError(f"ci.files.{key} is not a file within {root}", location)
    if kind in configured_paths or kind in _CI_SYSTEMS:
        return root / str(configured_paths.get(kind) or _CI_SYSTEMS[kind].FILE)
    directory = selection.project.base_directory
    readme_paths = (path for path in directory.iterdir() if path.name.lower() == "readme.md")
    return min(readme_paths, default=directory / "README.md")


def _render_variant_table(selection: MatrixSelection) -> str:
    rows = list_install_rows(selection.full_plan.variants, selection.metadata.name)
    return readme_table.format_variant_table(rows)


def _render_pipeline(
    kind: str,
    selection: MatrixSelection,
    repository_paths: RepositoryPaths,
    current_text: str,
    on_event: NoticeHandler,
    *,
    is_check: bool = False,
) -> str:
    system = _CI_SYSTEMS[kind]
    pipeline = create_pipeline(
        selection.selected_plan.variants,
        selection.config,
        read_build_times(selection.times_file),
        repository_paths,
        system.LIMITS,
    )
    if system is github and not all(runner.install for runner in pipeline.list_runner_configs()):
        # A check must have the same result on every host, however manybuild was installed.
        source = github.read_install_source(current_text)
        if not (is_check and source):
            source = install_source.detect_source() or source
        pipeline = structs.replace(pipeline, install_source=source)
    for path in repository_paths.list_external_paths():
        on_event(Notice(f"warning: {path} is outside the repository and must exist on each runner"))
    project = re.sub(r"[^\w ./:@+-]", "?", repository_paths.project, flags=re.ASCII)
    # `_compare_files` recognizes generated files by this line.
    header = f"Written by `manybuild ci {kind} {project}`. Edit the configuration, not this file."
    return f"{system.COMMENT} {header}\n\n{system.render_pipeline(pipeline, current_text)}"
