"""`manybuild ci`"""

import argparse
import difflib
import itertools
import shlex
import sys
from pathlib import Path

from manybuild import api
from manybuild.api.ci import CI_FILE_KINDS
from manybuild.cli import formatting, selection
from manybuild.errors import UsageError

_MAX_DIFF_LINES = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=[*CI_FILE_KINDS, "times"],
        help="the file to generate: a pipeline, the README's table, or manybuild.times",
    )
    selection.add_arguments(parser)
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--write", action="store_true", help="write the file, and update any README table"
    )
    action.add_argument("--check", action="store_true", help="fail if --write would change a file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="for times: the output directory to read"
    )


def run_command(arguments: argparse.Namespace) -> int:
    plan_options = selection.parse_plan_options(arguments)
    if arguments.kind == "times":
        if arguments.check:
            raise UsageError("ci times does not accept --check: build times vary between runs")
        build_times = api.record_build_times(plan_options, output_directory=arguments.output)
        _print_build_times(build_times, arguments.json)
        return 0
    if arguments.output:
        raise UsageError(
            "--output applies only to ci times", "Use --write, and ci.files for the path."
        )
    options = api.CiOptions(kind=arguments.kind, plan=plan_options)
    if arguments.write or arguments.check:
        process_files = api.write_ci_files if arguments.write else api.check_ci_files
        results = process_files(options, on_event=formatting.print_notice)
        _print_results(results, arguments.json)
        if arguments.check and any(r.status != api.CiFileStatus.UP_TO_DATE for r in results):
            command = _format_write_command(options)
            formatting.print_note(f"error: run `{command}`, and commit the result")
            return 1
        return 0
    rendered_file = api.render_ci_file(options, on_event=formatting.print_notice)
    if arguments.json:
        formatting.print_json(rendered_file)
    else:
        sys.stdout.buffer.write(rendered_file.text.encode(errors="surrogateescape"))
    return 0


def _print_results(results: list[api.CiFileResult], as_json: bool) -> None:
    for result in results:
        if result.status == api.CiFileStatus.OUT_OF_DATE:
            _print_diff(result)
    if as_json:
        files = [{"path": result.path, "status": result.status} for result in results]
        formatting.print_json({"files": files})
    else:
        for result in results:
            print(f"{formatting.format_path(result.path)}: {result.status}")


def _print_diff(result: api.CiFileResult) -> None:
    lines = difflib.unified_diff(
        result.previous_text.splitlines(),
        result.expected_text.splitlines(),
        formatting.format_path(result.path),
        "expected",
        lineterm="",
        n=1,
    )
    formatting.print_note(map(formatting.sanitize_text, itertools.islice(lines, _MAX_DIFF_LINES)))


def _format_write_command(options: api.CiOptions) -> str:
    command = ["manybuild", "ci", options.kind, *options.plan.format_project_arguments()]
    for glob in options.plan.only:
        command += ["--only", glob]
    return shlex.join([*command, "--write"])


def _print_build_times(build_times: api.RecordedBuildTimes, as_json: bool) -> None:
    if as_json:
        formatting.print_json({"path": build_times.path, "seconds": build_times.seconds})
        return
    variant_count = formatting.format_count(len(build_times.measured_variants), "variant")
    print(f"{formatting.format_path(build_times.path)}: recorded {variant_count}")
    formatting.print_note("The shards may have changed: regenerate the pipeline, and commit both.")
