"""The build records in `logs/`, used for reports and for balancing shards.

Each variant has a separate record, and every host writes the same matrix table, so output
directories can be merged by copying.
"""

from pathlib import Path

from msgspec import Struct, field

from manybuild.errors import Finding
from manybuild.project.output_filter import MATRIX_TABLE_PATH
from manybuild.util.versioned_file import read_versioned_json

FORMAT_VERSION = 1
NO_RESULT = "no result"  # The status of a variant that failed, and whose rebuild did not finish.


class StepRecord(Struct, frozen=True, kw_only=True):
    name: str
    # Unix time, so that the steps of several hosts are comparable.
    start_time: float = field(name="started")
    seconds: float


class BuildRecord(Struct, frozen=True, kw_only=True):
    """One variant's result. For an up-to-date variant, only `status` describes the latest run."""

    version: int = FORMAT_VERSION
    project: str
    id: str
    axes: dict[str, str]
    status: str
    seconds: float  # 0 if no build was recorded.
    steps: list[StepRecord] = []
    compiled: int = 0
    reused: int = 0
    served_by: str | None = None
    artifacts: list[str] = []  # File names in the output directory.
    findings: list[Finding] = []
    error: str | None = None
    log_end: list[str] = []  # The log's last lines, if the build failed.


class SkippedRecord(Struct, frozen=True, kw_only=True):
    axes: dict[str, str]
    reason: str


class MatrixTable(Struct, frozen=True, kw_only=True):
    """The complete matrix, including the variants that were not built."""

    version: int = FORMAT_VERSION
    project: str
    variants: dict[str, dict[str, str]]  # The axes of each id.
    skipped: list[SkippedRecord]


def get_record_path(output_directory: Path, variant_id: str) -> Path:
    return output_directory / "logs" / f"{variant_id}.json"


def get_table_path(output_directory: Path) -> Path:
    """Return the matrix table's path. No variant id starts with "_", so no record collides."""
    return output_directory / MATRIX_TABLE_PATH


def read_record(output_directory: Path, variant_id: str) -> BuildRecord | None:
    """Return the record of `variant_id`, or None if it is absent or corrupted."""
    record = read_versioned_json(
        get_record_path(output_directory, variant_id), BuildRecord, FORMAT_VERSION
    )
    return record if record and record.id == variant_id else None


def read_all_records(output_directory: Path) -> dict[str, BuildRecord]:
    records = (
        read_record(output_directory, file.stem)
        for file in sorted(output_directory.glob("logs/*.json"))
    )
    return {record.id: record for record in records if record}


def read_matrix_table(output_directory: Path) -> MatrixTable | None:
    return read_versioned_json(get_table_path(output_directory), MatrixTable, FORMAT_VERSION)
