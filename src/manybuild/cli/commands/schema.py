"""`manybuild schema`"""

import argparse
from pathlib import Path

from manybuild import api
from manybuild.api.schema import SCHEMA_FILENAME
from manybuild.cli import formatting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--link",
        nargs="?",
        type=Path,
        const=Path("manybuild.toml"),
        metavar="FILE",
        help=f"write {SCHEMA_FILENAME} beside this configuration file (default: manybuild.toml), "
        "and add a #:schema directive for editors to its first line",
    )


def run_command(arguments: argparse.Namespace) -> int:
    if not arguments.link:
        formatting.print_json(api.generate_schema())
        return 0
    link = api.link_schema(arguments.link)
    if arguments.json:
        formatting.print_json({"schema": link.schema_file, "configuration": link.config_file})
    else:
        print(f"{link.config_file} now references {link.schema_file}")
    return 0
