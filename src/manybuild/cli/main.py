"""The entry point, which converts exceptions to error messages and exit codes."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from manybuild import __version__
from manybuild.cli import examples, interrupts, verbosity
from manybuild.errors import ManybuildError, UsageError
from manybuild.util.run_cache import open_run_cache

# Each command is a module with `add_arguments` and `run_command`. Only the selected one is
# imported, so that `plan` does not load the dependencies of `build`.
COMMANDS = {
    "init": "generate a configuration from the project's build files",
    "plan": "list the variants, without downloading anything",
    "explain": "show each setting of a variant, and its origin",
    "lock": "pin every toolchain and build requirement in manybuild.lock",
    "build": "build the variants",
    "test": "run the GPU tests of artifacts that were built on another host",
    "shell": "enter a variant's build environment, or run one command in it",
    "inspect": "show the contents of a wheel, conda package, archive or library",
    "verify": "verify artifacts against their own names and metadata",
    "diagnose": "find the cause of a failure in a log",
    "doctor": "report on the host and the project checkout",
    "diff": "compare two variants, artifacts or logs, or the matrix with a commit",
    "image": "print a Dockerfile for a variant, or a compose file for the matrix",
    "container": "run a step of a generated Dockerfile, or a command in a builder image",
    "ci": "generate a pipeline for GitHub, GitLab or Jenkins, or the README's table of variants",
    "report": "show the results in an output directory, as text, HTML or Markdown",
    "index": "generate pip indexes and a conda channel for an output directory",
    "publish": "check that a release is complete, and upload it",
    "cache": "show the size of the cache, or prune it",
    "clean": "remove build directories, cached objects or toolchains",
    "schema": "print the JSON schema of the configuration, or link it for an editor",
    "completion": "print a shell completion script",
}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    if is_completing := "_ARGCOMPLETE" in os.environ:
        argv = os.environ.get("COMP_LINE", "").split()[1:]
    parser = argparse.ArgumentParser(
        prog="manybuild", description="Build every variant of a native library from one table."
    )
    parser.add_argument("--version", action="version", version=f"manybuild {__version__}")
    examples.add_examples(parser, "")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # The other commands are needed only for the top-level help, errors and completion.
    has_command = not is_completing and bool(argv) and argv[0] in COMMANDS
    for name in argv[:1] if has_command else COMMANDS:
        command = commands.add_parser(name, help=COMMANDS[name], description=COMMANDS[name])
        if name in argv[:1]:
            module = import_module(f"manybuild.cli.commands.{name}")
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.add_argument(
                "-v",
                "--verbose",
                action="count",
                default=0,
                help="log each action to stderr; -vv also logs each subprocess",
            )
            command.set_defaults(run=module.run_command)
            examples.add_examples(command, name)
    if is_completing:
        command_parser = commands.choices.get(argv[0]) if argv else None
        import_module("manybuild.cli.commands.completion").handle_completion_request(
            parser, command_parser
        )
    return parser.parse_args(argv)


@open_run_cache()
def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    interrupts.install_handlers()
    try:
        with verbosity.log_to_stderr(arguments.verbose):
            exit_code: int = arguments.run(arguments)
        sys.stdout.flush()
    except ManybuildError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except BrokenPipeError:  # As in `manybuild plan | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        is_path_error = isinstance(error, NotADirectoryError | FileExistsError)
        return UsageError.exit_code if is_path_error else ManybuildError.exit_code
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return interrupts.EXIT_CODE
    return exit_code
