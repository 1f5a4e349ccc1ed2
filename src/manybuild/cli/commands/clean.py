"""`manybuild clean`"""

import argparse

from manybuild import api
from manybuild.cli import formatting, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--compile-cache",
        action="store_true",
        help="also remove the cached objects of every project",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="also remove cached objects, toolchains, downloads and all other build directories",
    )


def run_command(arguments: argparse.Namespace) -> int:
    removed_paths = api.clean_cache(
        selection.parse_plan_options(arguments),
        objects=arguments.compile_cache,
        everything=arguments.all,
        on_event=formatting.print_notice,
    )
    if arguments.json:
        formatting.print_json({"removed": removed_paths})
    else:
        print("\n".join(f"removed {path}" for path in removed_paths) or "nothing to remove")
    return 0
