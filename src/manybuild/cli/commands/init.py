"""`manybuild init`"""

import argparse
import shlex
from pathlib import Path

from manybuild import api
from manybuild.cli import formatting, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_project_argument(parser)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="the file to write (default: PROJECT/manybuild.toml)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the configuration without writing it"
    )


def run_command(arguments: argparse.Namespace) -> int:
    result = api.init_config(arguments.project, config=arguments.config, dry_run=arguments.dry_run)
    if arguments.json:
        formatting.print_json(
            {
                "file": result.file,
                "text": result.text,
                "variants": result.variant_ids,
                "notes": result.notes,
            }
        )
        return 0
    print(result.text, end="")
    if result.file:
        variants = formatting.format_count(len(result.variant_ids), "variant")
        options = api.PlanOptions(project=arguments.project, config=arguments.config)
        command = shlex.join(["manybuild", "build", *options.format_project_arguments()])
        formatting.print_note(f"\nwrote {result.file}, which has {variants}. Next: {command}")
    return 0
