"""A report as Markdown, for the summary of a CI job."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from manybuild.api import markdown
from manybuild.api.markdown import format_code_span
from manybuild.api.report import (
    BuildReport,
    ResultGroup,
    SkippedRecord,
    VariantReport,
    grid,
    sizes,
    timeline,
)
from manybuild.cli import formatting, report_text

# GitHub discards the entire summary of a step that writes more than 1 MiB.
MAX_SUMMARY_BYTES = 1_000_000
_SYMBOLS = {"failed": "❌", "absent": "⬜", "partly": "🟡", "passed": "✅"}
_MAX_DETAILS_LENGTH = 4000
_MAX_DETAILED_GROUPS = 20  # Leaves space for the grid, which shows all failures.
_TRUNCATION_NOTICE = (
    "\n\n*The rest is too long for a summary. `manybuild report --html` shows it all.*\n"
)


def format_markdown_summary(report: BuildReport) -> str:
    """Return `report` as Markdown, most important first, truncated to `MAX_SUMMARY_BYTES`."""
    fragments: list[str] = []
    remaining_bytes = MAX_SUMMARY_BYTES - len(_TRUNCATION_NOTICE) - len("\n\n</details>")
    for fragment in _generate_fragments(report):
        if (remaining_bytes := remaining_bytes - len(fragment.encode())) < 0:
            text = "".join(fragments)
            if text.count("\n<details>") > text.count("\n</d"):
                text += "\n\n</details>"
            return text + _TRUNCATION_NOTICE
        fragments.append(fragment)
    return "".join(fragments) + "\n"


def _generate_fragments(report: BuildReport) -> Iterator[str]:
    """Yield the fragments of the summary, which may be truncated after any of them."""
    outcome_counts = Counter(map(report_text.get_outcome, report.results))
    worst_outcome = next(outcome for outcome in _SYMBOLS if outcome_counts[outcome])
    yield (
        f"## {_SYMBOLS[worst_outcome]} {format_code_span(report.project)}: "
        f"{report_text.format_title(report)}"
    )
    bullet_points = [*report_text.list_caveats(report), *_format_statistics(report)]
    if bullet_points:
        yield "\n" + "".join(f"\n- {bullet_point}" for bullet_point in bullet_points)
    yield from _format_groups("Failures", report.group_failures())
    yield "\n\n### Matrix"
    yield from _format_grid(grid.create_grid(report))
    legend = (
        f"{_SYMBOLS[outcome]} {text}"
        for outcome, text in report_text.OUTCOME_DESCRIPTIONS.items()
        if outcome_counts[outcome]
    )
    yield "\n\n" + " · ".join(legend)
    yield from _format_groups("Notes", report.group_warnings())
    yield from _wrap_in_details(
        "Uncompressed size by GPU architecture",
        _format_size_table(sizes.list_largest_breakdowns(report.results)),
    )
    rows = (_format_result_row(result) for result in report_text.sort_by_severity(report))
    yield from _wrap_in_details("Each variant", _format_table_fragments(report_text.COLUMNS, rows))


def _format_statistics(report: BuildReport) -> Iterator[str]:
    reused_count, object_count = report_text.count_cache_hits(report.results)
    if build_timeline := timeline.create_timeline(report.results):
        cache_suffix = ""
        if object_count:
            objects = formatting.format_count(object_count, "object")
            cache_suffix = f", with {reused_count:,} of {objects} from the cache"
        yield f"Building took {formatting.format_duration(build_timeline.seconds)}{cache_suffix}."


def _format_groups(title: str, groups: list[ResultGroup]) -> Iterator[str]:
    if groups:
        yield f"\n\n### {title}"
    for group in groups[:_MAX_DETAILED_GROUPS]:
        details = formatting.sanitize_text(
            "\n".join(report_text.format_group_details(group)).expandtabs()
        )
        lines = details[:_MAX_DETAILS_LENGTH].splitlines()
        if len(details) > _MAX_DETAILS_LENGTH:
            lines.append("...")
        wrapped_lines = (textwrap.fill(line, 110, subsequent_indent="    ") for line in lines)
        yield (
            f"\n\n{format_code_span(report_text.format_group_title(group))}\n\n"
            f"{markdown.format_code_block('\n'.join(wrapped_lines))}"
        )
    if len(groups) > _MAX_DETAILED_GROUPS:
        yield f"\n\nAnd {len(groups) - _MAX_DETAILED_GROUPS:,} more, which the HTML report shows."


def _format_table_fragments(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    header_line, separator_line, *row_lines = markdown.format_markdown_table(header, rows).split(
        "\n"
    )
    yield f"\n\n{header_line}\n{separator_line}"
    yield from (f"\n{line}" for line in row_lines)


def _wrap_in_details(title: str, fragments: Iterable[str]) -> Iterator[str]:
    if content := list(fragments):
        yield from (f"\n\n<details><summary>{title}</summary>", *content, "\n\n</details>")


def _format_grid(layout: grid.Grid) -> Iterator[str]:
    def format_cell(entry: VariantReport | SkippedRecord | None) -> str:
        if isinstance(entry, VariantReport):
            return _SYMBOLS[report_text.get_outcome(entry)]
        return "skipped" if entry else ""

    columns = [
        "<br>".join(format_code_span(value or "-") for value in key) for key in layout.columns
    ]
    rows = (
        [*(format_code_span(value or "-") for value in key), *map(format_cell, cells)]
        for key, cells in layout.rows.items()
    )
    return _format_table_fragments([*map(format_code_span, layout.row_axes), *columns], rows)


def _format_size_table(size_breakdowns: list[sizes.SizeBreakdown]) -> Iterable[str]:
    gpu_archs = sizes.list_gpu_archs(size_breakdowns)
    rows = (
        [
            format_code_span(breakdown.name),
            *(
                formatting.format_size(breakdown.bytes_by_gpu_arch[gpu_arch])
                if gpu_arch in breakdown.bytes_by_gpu_arch
                else ""
                for gpu_arch in gpu_archs
            ),
            formatting.format_size(sum(breakdown.other_bytes.values())),
        ]
        for breakdown in size_breakdowns
    )
    return (
        _format_table_fragments(["build", *map(format_code_span, gpu_archs), "other"], rows)
        if gpu_archs
        else ()
    )


def _format_result_row(result: VariantReport) -> list[str]:
    variant, status, *statistics = report_text.format_result_row(result)
    return [
        format_code_span(variant),
        f"{_SYMBOLS[report_text.get_outcome(result)]} {format_code_span(status)}",
        *statistics,
    ]
