"""Render a report as one HTML page, with no scripts or external resources."""

import itertools
import os
import time
from collections import Counter
from pathlib import Path
from urllib.parse import quote

import jinja2

from manybuild import __version__
from manybuild.api.report import BuildReport, format_variant_id, grid, sizes, timeline
from manybuild.cli import formatting, report_text

_SYMBOLS = {"failed": "✕", "absent": "?", "partly": "◐", "passed": "✓"}
_TICK_INTERVALS_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800)
_MAX_TICKS = 8


def render_html_report(report: BuildReport, output_directory: Path, html_path: Path) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("manybuild.cli", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "size": formatting.format_size,
        "duration": formatting.format_duration,
        "count_noun": formatting.format_count,
        "log_text": lambda text: formatting.sanitize_text(text.expandtabs()),
        "percent": lambda part, total: f"{part / (total or 1):.3%}",
        "variant_id": format_variant_id,
    }
    build_timeline = timeline.create_timeline(report.results)
    largest_builds = sizes.list_largest_breakdowns(report.results)
    files = {file.name: file for result in report.results for file in result.files}
    gpu_archs = sizes.list_gpu_archs(sizes.get_size_breakdown(file, "") for file in files.values())
    templates.globals |= {
        "report": report,
        "report_text": report_text,
        "symbols": _SYMBOLS,
        "outcome_counts": Counter(map(report_text.get_outcome, report.results)),
        "grid": grid.create_grid(report),
        "spans": grid.get_header_spans,
        "timeline": build_timeline,
        "ticks": _get_axis_ticks(build_timeline.seconds) if build_timeline else {},
        "end_time": build_timeline
        and time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(build_timeline.end_time)),
        "sizes": largest_builds,
        "hues": _assign_hues(gpu_archs),
        "files": list(files.values()),
        "logs": _get_log_links(report, output_directory, html_path),
        "version": __version__,
    }
    return templates.get_template("report.html").render()


def _get_axis_ticks(total_seconds: float) -> dict[int, str]:
    steps = itertools.chain(_TICK_INTERVALS_SECONDS, itertools.count(3600, 3600))
    step = next(step for step in steps if total_seconds / step <= _MAX_TICKS)
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    return {
        offset: f"{offset // unit} {name}"
        for offset in range(0, int(total_seconds * 0.95) + 1, step)
    }


def _assign_hues(gpu_archs: list[str]) -> dict[str, int]:
    """Assign evenly spaced hues to `gpu_archs` in order, avoiding the red used for failures."""
    return {arch: 330 - 260 * i // max(len(gpu_archs) - 1, 3) for i, arch in enumerate(gpu_archs)}


def _get_log_links(report: BuildReport, output_directory: Path, html_path: Path) -> dict[str, str]:
    """Return the URL of each log relative to `html_path`, by variant id.

    The result is empty unless `output_directory` contains the page's directory or is inside it,
    because any other URL would expose a private path.
    """
    output_directory, page_directory = output_directory.resolve(), html_path.parent.resolve()
    if not (
        output_directory.is_relative_to(page_directory)
        or page_directory.is_relative_to(output_directory)
    ) or page_directory == Path("/"):
        return {}
    logs = {result.id: output_directory / result.log_path for result in report.results}
    return {
        variant: "./" + quote(os.fsencode(os.path.relpath(log_path, page_directory)))
        for variant, log_path in logs.items()
        if log_path.is_file()
    }
