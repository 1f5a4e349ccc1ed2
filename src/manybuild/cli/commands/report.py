"""`manybuild report`"""

import argparse
import sys
from pathlib import Path

from msgspec import structs

from manybuild import api
from manybuild.api.report import BuildReport, VariantReport, write_report_file
from manybuild.cli import formatting, report_text
from manybuild.errors import UsageError
lazy from manybuild.cli import report_markdown, report_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="an output directory, such as dist"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a standalone HTML page")
    parser.add_argument("--markdown", action="store_true", help="print a Markdown CI job summary")


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.json and arguments.markdown:
        raise UsageError("--json and --markdown both print to standard output", "Choose one.")
    if arguments.html and arguments.html.is_dir():
        example = arguments.html / "report.html"
        raise UsageError(
            f"{arguments.html} is a directory", f"Pass a file path, such as {example}."
        )
    report = api.read_report(arguments.directory)
    if html_path := arguments.html:
        page = report_page.render_html_report(report, arguments.directory, html_path)
        write_report_file(html_path, page)
        formatting.print_note(f"wrote {html_path}")
    if arguments.json:
        variants = [_result_to_json(result) for result in report.results]
        formatting.print_json({"variants": variants, "skipped": report.skipped})
    elif arguments.markdown:
        sys.stdout.buffer.write(report_markdown.format_markdown_summary(report).encode())
    elif not html_path:
        print(formatting.sanitize_text(_format_text_report(report)))
    return 0


def _result_to_json(result: VariantReport) -> dict[str, object]:
    return structs.asdict(result) | {"gpu_test": result.gpu_test, "not_run": result.skipped_tests}


def _format_text_report(report: BuildReport) -> str:
    rows = [
        report_text.format_result_row(result) for result in report_text.sort_by_severity(report)
    ]
    blocks = [
        "\n".join(
            [
                f"error: {report_text.format_group_title(group)}",
                *report_text.format_group_details(group),
            ]
        )
        for group in report.group_failures()
    ]
    blocks.append(formatting.format_table([report_text.COLUMNS, *rows]))
    blocks.append("\n".join([report_text.format_title(report), *report_text.list_caveats(report)]))
    return "\n\n".join(blocks)
