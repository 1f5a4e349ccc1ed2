"""`manybuild completion`, and the handler for a shell's completion requests."""

import argparse
import os
from pathlib import Path

import argcomplete

from manybuild import api
from manybuild.cli import formatting
from manybuild.errors import ManybuildError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"], help="the target shell")


def run_command(arguments: argparse.Namespace) -> int:
    script = argcomplete.shellcode(["manybuild"], shell=arguments.shell)
    if arguments.json:
        formatting.print_json({"script": script})
    else:
        print(script)
    return 0


def handle_completion_request(
    parser: argparse.ArgumentParser, command_parser: argparse.ArgumentParser | None
) -> None:
    """Print the completions for `parser`, and exit the process."""
    for action in command_parser._actions if command_parser else ():
        if action.dest == "only":
            action.completer = _complete_variant_ids  # type: ignore[attr-defined]
    argcomplete.autocomplete(parser, always_complete_options=False)


def _complete_variant_ids(parsed_args: argparse.Namespace, **_: object) -> list[str]:
    project = os.path.expanduser(parsed_args.project or ".")
    if not Path(project).is_dir():  # Completion must not fetch or unpack a project.
        return []
    options = api.PlanOptions(project=project, config=parsed_args.config, overrides=parsed_args.set)
    try:
        return [recipe.id for recipe in api.plan_matrix(options).recipes]
    except ManybuildError:
        return []
