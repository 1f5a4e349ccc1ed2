"""The text of a report, shared by all output formats."""

from collections import Counter

lazy from rich.text import Text

from manybuild.api.report import (
    FAILED,
    NO_RESULT,
    BuildReport,
    ResultGroup,
    VariantReport,
    format_finding,
)
from manybuild.cli import formatting
from manybuild.cli.formatting import format_count
from manybuild.errors import format_truncated_list

COLUMNS = ("variant", "status", "tests", "time", "cache hits", "size")
# Variant outcomes, worst first.
OUTCOME_DESCRIPTIONS = {
    "failed": "failed",
    "absent": "no result here",
    "partly": "built, with tests not run",
    "passed": "built, with every test passed",
}
_MAX_LISTED_IDS = 8


def get_outcome(result: VariantReport) -> str:
    if result.error:
        return "failed"
    return (
        "absent" if result.status == NO_RESULT else "partly" if result.skipped_tests else "passed"
    )


def sort_by_severity(report: BuildReport) -> list[VariantReport]:
    order = list(OUTCOME_DESCRIPTIONS)
    return sorted(report.results, key=lambda result: order.index(get_outcome(result)))


def format_title(report: BuildReport) -> str:
    outcome_counts, variant_count = Counter(map(get_outcome, report.results)), len(report.results)
    if outcome_counts["failed"]:
        return f"{outcome_counts['failed']:,} of {format_count(variant_count, 'variant')} failed"
    if outcome_counts["absent"]:
        return (
            f"{variant_count - outcome_counts['absent']:,} of "
            f"{format_count(variant_count, 'variant')} built"
        )
    return f"All {variant_count:,} variants built" if variant_count > 1 else "1 variant built"


def list_caveats(report: BuildReport) -> list[str]:
    """Return the caveats that the title of `report` omits, such as tests that did not run."""
    gpu_test_counts = Counter(result.gpu_test for result in report.results)
    skipped_test_count = sum(bool(result.skipped_cpu_tests) for result in report.results)
    missing_count = sum(result.status == NO_RESULT for result in report.results)
    counts_by_template = {
        "This directory has no result for {}.": missing_count,
        "The GPU test did not run for {}.": gpu_test_counts["not run"],
        "No GPU test is set for {} with GPU support.": gpu_test_counts["none"],
        "Some tests that need no GPU did not run for {}.": skipped_test_count,
    }
    return [
        text.format(format_count(count, "variant"))
        for text, count in counts_by_template.items()
        if count
    ]


def format_test_results(result: VariantReport) -> str:
    if not result.files:
        return "-"
    skipped_count = len(result.skipped_cpu_tests)
    gpu_result = result.gpu_test
    parts = [
        f"{result.passed_count} passed",
        f"{skipped_count} not run" if skipped_count else "",
        "no GPU test" if gpu_result == "none" else gpu_result and f"GPU test {gpu_result}",
    ]
    return ", ".join(filter(None, parts))


def format_status(result: VariantReport) -> str:
    record = result.record
    if record and record.served_by and result.status == record.status:
        return f"{result.status} (by {record.served_by})"
    if record and record.steps and result.status == FAILED:
        return f"failed in {record.steps[-1].name}"
    return result.status


def format_build_time(result: VariantReport) -> str:
    return (
        formatting.format_duration(result.record.seconds)
        if result.record and result.record.steps
        else "-"
    )


def count_cache_hits(results: list[VariantReport]) -> tuple[int, int]:
    """Return the number of objects reused from the cache, and the total number of objects."""
    records = [result.record for result in results if result.record]
    return sum(r.reused for r in records), sum(r.reused + r.compiled for r in records)


def format_result_row(result: VariantReport) -> tuple[str, ...]:
    reused_count, object_count = count_cache_hits([result])
    hits = f"{reused_count}/{object_count}" if object_count else "-"
    size = formatting.format_size(result.size) if result.files else "-"
    return (
        result.id,
        format_status(result),
        format_test_results(result),
        format_build_time(result),
        hits,
        size,
    )


def format_group_title(group: ResultGroup) -> str:
    ids = [result.id for result in group.results]
    id_list = format_truncated_list(ids, _MAX_LISTED_IDS)
    return f"{id_list} ({group.common_axes})" if group.common_axes else id_list


def get_log_tail(group: ResultGroup) -> list[str]:
    """Return the last lines of the log of `group` if no finding has a known cause."""
    record = group.results[0].record
    if not record or group.has_known_cause:
        return []
    return [Text.from_ansi(line).plain for line in record.log_end]


def format_group_details(group: ResultGroup) -> list[str]:
    error = group.results[0].error
    lines = [error] if error and all(error != f.evidence for f in group.findings) else []
    for index, finding in enumerate(group.findings):
        lines += format_finding(finding, "note" if not error else "also" if index else "cause")
    if log_tail := get_log_tail(group):
        lines += ["the log ends:", *(f"  | {line}" for line in log_tail)]
    return lines
