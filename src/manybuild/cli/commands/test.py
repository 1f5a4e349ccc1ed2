"""`manybuild test`"""

import argparse
from pathlib import Path

from manybuild import api
from manybuild.cli import selection
from manybuild.cli.failures import print_failures
from manybuild.cli.formatting import (
    format_duration,
    format_table,
    print_json,
    print_note,
    print_notice,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="the output directory (default: PROJECT/dist)",
    )
    parser.add_argument(
        "--gpu-runner",
        action="append",
        metavar="LABEL",
        help="select the variants whose ci.gpu-runner is LABEL; repeat it for a list of labels",
    )
    parser.add_argument(
        "--results",
        type=Path,
        metavar="DIR",
        help="also copy the updated manifests and logs to DIR, to merge into an output directory",
    )


def run_command(arguments: argparse.Namespace) -> int:
    options = api.GpuTestOptions(
        output_directory=arguments.output,
        runner_labels=arguments.gpu_runner or (),
        results_directory=arguments.results,
    )
    plan_options = selection.parse_plan_options(arguments)
    results = api.run_gpu_tests(plan_options, options, on_event=_print_event)
    print_failures(results, None)
    if arguments.json:
        print_json({"variants": [_result_to_json(result) for result in results]})
    else:
        rows = [
            (result.recipe.id, result.result, format_duration(result.seconds), str(result.log_path))
            for result in results
        ]
        print(format_table([("variant", "GPU test", "time", "log"), *rows]))
    return int(any(result.result != api.TestResult.PASSED for result in results))


def _print_event(event: api.GpuTestFinished | api.Notice) -> None:
    if isinstance(event, api.Notice):
        print_notice(event)
    else:
        print_note(f"{event.result.recipe.id}: {event.result.result}")


def _result_to_json(result: api.GpuTestResult) -> dict[str, object]:
    return {
        "id": result.recipe.id,
        "axes": result.recipe.axes,
        "result": result.result,
        "seconds": round(result.seconds, 3),
        "artifacts": result.artifacts,
        "log": result.log_path,
        "findings": result.findings,
        "error": result.error or None,
    }
