"""`manybuild container`"""

import argparse

from manybuild.api.container import exec_builder_command, install_image_step
from manybuild.cli import formatting
from manybuild.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("install", "run"),
        help="install one step of a Dockerfile into /opt/manybuild, or run a manybuild command "
        "in a builder image as the owner of the mounted project",
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="for install, the step's JSON; for run, the command after --",
    )


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.action == "run":
        exec_builder_command([*arguments.arguments, *(["--json"] if arguments.json else [])])
    if len(arguments.arguments) != 1:
        raise UsageError(
            f"container install requires one step, and got {len(arguments.arguments)} arguments",
            "Generate the Dockerfile with `manybuild image`.",
        )
    install_directory = install_image_step(arguments.arguments[0])
    if arguments.json:
        formatting.print_json({"directory": install_directory})
    return 0
