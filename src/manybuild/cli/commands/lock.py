"""`manybuild lock`"""

import argparse

from manybuild import api
from manybuild.cli import selection
from manybuild.cli.formatting import format_count, print_json, print_note, print_notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--upgrade",
        action="store_true",
        help="resolve the newest versions, ignoring the existing pins",
    )


def run_command(arguments: argparse.Namespace) -> int:
    result = api.lock_matrix(
        selection.parse_plan_options(arguments), upgrade=arguments.upgrade, on_event=_print_event
    )
    if arguments.json:
        print_json(
            {"lock": result.path, "conda": result.conda_packages, "python": result.python_pins}
        )
    else:
        conda_count = format_count(len(result.conda_packages), "conda package")
        print(f"{result.path} pins {conda_count} and {len(result.python_pins)} from Python's index")
    return 0


def _print_event(event: api.VariantResolved | api.Notice) -> None:
    if isinstance(event, api.Notice):
        print_notice(event)
    else:
        print_note(f"{event.variant_id}: resolved")
