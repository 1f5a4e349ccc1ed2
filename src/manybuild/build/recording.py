"""Convert the results of a run into build records, and write them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import structs

from manybuild.artifacts import build_record as records
from manybuild.artifacts.build_record import (
    NO_RESULT,
    BuildRecord,
    MatrixTable,
    SkippedRecord,
    StepRecord,
)
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.results import VariantResult, VariantStatus
from manybuild.diagnose.anonymize import Redactor
from manybuild.plan.matrix import Plan
from manybuild.plan.recipe import Recipe
from manybuild.util.variant_log import VariantLog
from manybuild.util.versioned_file import write_json

MAX_LINE_LENGTH = 300
_LOG_TAIL_LINE_COUNT = 15


def read_log_tail(log_path: Path) -> list[str]:
    """Return the last lines of `log_path`, excluding manybuild's messages."""
    with log_path.open(errors="replace") as file:
        build_lines = deque(
            (line for line in file if not line.startswith("manybuild: ")), _LOG_TAIL_LINE_COUNT
        )
    return [line.rstrip() for line in build_lines]


def create_build_record(result: VariantResult, project_name: str) -> BuildRecord:
    """Return the record of `result` for the current run."""
    clock_offset = time.time() - time.monotonic()
    return BuildRecord(
        project=project_name,
        id=result.recipe.id,
        axes=result.recipe.axes,
        status=str(result.status),
        seconds=round(result.seconds, 3),
        steps=[
            StepRecord(
                name=name, start_time=round(start + clock_offset, 3), seconds=round(end - start, 3)
            )
            for name, start, end in result.iterate_step_spans()
        ],
        compiled=result.compile_counts.compiled_count,
        reused=result.compile_counts.reused_count,
        served_by=result.reused_from,
        artifacts=[path.name for path in result.artifacts],
        findings=list(result.findings),
        error=result.error or None,
    )


@contextmanager
def record_results(
    recipes: Iterable[Recipe], full_plan: Plan | None, output: OutputDirectory
) -> Iterator[Callable[[VariantResult], None]]:
    """Yield a function that records a result of one of `recipes`.

    Each result is written when the block ends, even if it is interrupted. A built or failed
    variant's result is also written immediately, in case the run is killed. `full_plan` is written
    with the first result.
    """
    redact = Redactor(recipes)
    results: list[VariantResult] = []
    table_lock, has_table = threading.Lock(), False

    def write_result(result: VariantResult) -> None:
        nonlocal has_table
        _write_record(result, output, redact)
        with table_lock:
            if full_plan and not has_table:
                _write_table(full_plan, output)
                has_table = True

    def record_result(result: VariantResult) -> None:
        if result.status != VariantStatus.CONFIGURED:
            results.append(result)
        if result.status in (VariantStatus.BUILT, VariantStatus.FAILED):
            with suppress(OSError):  # The write on exit from the block reports the error.
                write_result(result)

    try:
        yield record_result
    finally:
        for result in results:
            write_result(result)


def open_log(recipe: Recipe, output: OutputDirectory) -> VariantLog:
    """Truncate the log of `recipe`, and reset a failure record that refers to its old lines."""
    previous_record = records.read_record(output.path, recipe.id)
    if previous_record and previous_record.error:
        record = BuildRecord(
            project=previous_record.project,
            id=previous_record.id,
            axes=previous_record.axes,
            status=NO_RESULT,
            seconds=0,
        )
        with suppress(OSError):  # On a full disk, the build reports the error.
            write_json(records.get_record_path(output.path, record.id), record)
    return VariantLog(output.get_log_path(recipe.id), secret_names=recipe.build.secrets)


def _write_record(result: VariantResult, output: OutputDirectory, redact: Redactor) -> None:
    record = _redact_record(
        create_build_record(result, output.project_name), result.log_path, redact
    )
    previous_record = records.read_record(output.path, record.id)
    built_nothing = not record.steps and not record.served_by and not record.error
    if built_nothing and previous_record and previous_record.artifacts == record.artifacts:
        record = structs.replace(previous_record, status=record.status, axes=record.axes)
    write_json(records.get_record_path(output.path, record.id), record)


def _redact_record(record: BuildRecord, log_path: Path, redact: Redactor) -> BuildRecord:
    def sanitize_text(text: str) -> str:
        # A file name that is not UTF-8 can be part of a message, and JSON cannot encode it.
        return redact(text).encode(errors="replace").decode()

    lines = read_log_tail(log_path) if record.error and log_path.exists() else []
    return structs.replace(
        record,
        error=record.error and sanitize_text(record.error),
        findings=[
            structs.replace(
                finding, evidence=sanitize_text(finding.evidence), fix=sanitize_text(finding.fix)
            )
            for finding in record.findings
        ],
        log_end=[sanitize_text(line)[:MAX_LINE_LENGTH] for line in lines],
    )


def _write_table(full_plan: Plan, output: OutputDirectory) -> None:
    """Write the matrix table, and delete the failure records of variants that it omits."""
    table = MatrixTable(
        project=output.project_name,
        variants={variant.recipe.id: variant.recipe.axes for variant in full_plan.variants},
        skipped=[SkippedRecord(axes=row.axes, reason=row.reason) for row in full_plan.skipped],
    )
    previous_table = records.read_matrix_table(output.path)
    if previous_table and previous_table.project == table.project:
        for variant_id in previous_table.variants.keys() - table.variants.keys():
            if (record := records.read_record(output.path, variant_id)) and record.error:
                records.get_record_path(output.path, variant_id).unlink(missing_ok=True)
    write_json(records.get_table_path(output.path), table)
