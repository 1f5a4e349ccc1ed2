"""`manybuild shell`"""

import argparse
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

from manybuild import api
from manybuild.cli import selection
from manybuild.cli.formatting import print_json, print_note, print_notice
from manybuild.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "-c", "--command", metavar="TEXT", help="a shell command to run in the build environment"
    )
    parser.add_argument(
        "--fresh",
        action="store_true",
        help="start from the checkout, not from the last build directory",
    )
    parser.epilog = "Arguments after -- are run as a command instead of an interactive shell."
    parse_known_args = parser.parse_known_args

    # argparse would parse the first argument after -- as PROJECT.
    def parse_with_program(
        args: Sequence[str], namespace: Any
    ) -> tuple[argparse.Namespace, list[str]]:
        separator_index = args.index("--") if "--" in args else len(args)
        arguments, unknown_args = parse_known_args(args[:separator_index], namespace)
        arguments.program = list(args[separator_index + 1 :])
        return arguments, unknown_args

    parser.parse_known_args = parse_with_program  # type: ignore[assignment,method-assign]


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.command and arguments.program:
        raise UsageError("specify a command with -c or after --, not both")
    args = arguments.program or (["sh", "-c", arguments.command] if arguments.command else [])
    plan_options = selection.parse_plan_options(arguments)
    use_tty = os.isatty(0) and os.isatty(1)
    with api.open_shell(plan_options, fresh=arguments.fresh, on_event=print_notice) as environment:
        if args:
            return _run_interactive(environment.create_command(args, use_tty=use_tty))
        directory = environment.directory
        if arguments.json:
            print_json({"folder": directory, "environment": environment.get_redacted_env()})
            return 0
        state = "as the last build or shell left it" if environment.is_resumed else "a fresh copy"
        print_note(f"{environment.variant_id}: {directory}, {state}. Run `exit` to quit.")
        return _run_interactive(_create_shell_command(environment, use_tty=use_tty))


def _create_shell_command(environment: api.BuildEnvironment, *, use_tty: bool) -> api.ShellCommand:
    path_entries = os.get_exec_path(environment.env)
    has_bash = any(os.path.lexists(f"{entry}/bash") for entry in path_entries)
    # No start-up files: they would prepend the user's directories to PATH.
    args = ["bash", "--norc", "--noprofile"] if has_bash else ["sh"]
    extra_env = {"PS1": f"({environment.variant_id}) $ ", "TERM": os.environ.get("TERM", "dumb")}
    return environment.create_command(args, extra_env, use_tty=use_tty)


def _run_interactive(command: api.ShellCommand) -> int:
    """Run `command` with the controlling terminal, ignoring SIGINT in this process."""
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        exit_code = subprocess.run(command.args, cwd=command.cwd, env=command.env).returncode
    except FileNotFoundError:
        print_note(f"error: command not found in the build environment: {command.args[0]}")
        return 127
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return exit_code if exit_code >= 0 else 128 - exit_code
