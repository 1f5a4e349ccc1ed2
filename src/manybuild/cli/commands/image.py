"""`manybuild image`"""

import argparse
import sys
from pathlib import Path

from manybuild import api
from manybuild.api.image import IMAGE_FILE_KINDS
from manybuild.cli import formatting, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "kind",
        choices=IMAGE_FILE_KINDS,
        help="a Dockerfile with a variant's toolchain or artifact, or a compose file with both",
    )
    selection.add_arguments(parser)
    parser.add_argument(
        "--dist", type=Path, metavar="DIR", help="the output directory (default: PROJECT/dist)"
    )


def run_command(arguments: argparse.Namespace) -> int:
    options = api.ImageOptions(
        kind=arguments.kind,
        plan=selection.parse_plan_options(arguments),
        output_directory=arguments.dist,
    )
    result = api.render_image_file(options, on_event=formatting.print_notice)
    if result.context_directory != Path.cwd():
        formatting.print_note(f"Use {result.context_directory} as the build context.")
    if arguments.json:
        formatting.print_json(result)
    else:
        sys.stdout.buffer.write(result.text.encode())
    return 0
