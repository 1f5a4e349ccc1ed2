"""Read the build results in an output directory, and structure them for rendering."""

from pathlib import Path

from manybuild.artifacts.build_record import NO_RESULT, SkippedRecord
from manybuild.diagnose.analyze import format_finding
from manybuild.plan.axes import format_variant_id
from manybuild.report import grid, results, sizes, timeline
from manybuild.report.results import FAILED, BuildReport, ResultGroup, VariantReport
from manybuild.util.files import write_atomic

# Besides the two functions, these are the types and layouts that renderers use.
__all__ = [
    "FAILED",
    "NO_RESULT",
    "BuildReport",
    "ResultGroup",
    "SkippedRecord",
    "VariantReport",
    "format_finding",
    "format_variant_id",
    "grid",
    "read_report",
    "sizes",
    "timeline",
    "write_report_file",
]


def read_report(output_directory: str | Path) -> BuildReport:
    """Return each variant's result from the records and manifests in `output_directory`.

    Raise `UsageError` if `output_directory` contains neither records nor manifests.
    """
    return results.read_report(Path(output_directory))


def write_report_file(path: Path, text: str) -> None:
    """Atomically write the rendered report `text` to `path`, creating its parent directories."""
    write_atomic(path, text.encode())
