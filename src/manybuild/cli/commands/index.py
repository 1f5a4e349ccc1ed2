"""`manybuild index`"""

import argparse
from pathlib import Path

from manybuild import api
from manybuild.cli import formatting
from manybuild.errors import ManybuildError

_NOUNS_BY_KIND = {"conda": "conda package"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="an output directory, such as dist"
    )
    parser.add_argument(
        "--merge",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="OTHER",
        help="first merge the artifacts of these output directories into DIR",
    )


def run_command(arguments: argparse.Namespace) -> int:
    directory = arguments.directory
    result = api.index_artifacts(
        api.IndexOptions(output_directory=directory, merge=arguments.merge)
    )
    if arguments.json:
        formatting.print_json(
            {"indexes": result.indexes, "files": result.files, "left_out": result.excluded_files}
        )
    elif result.files:
        rows = [
            [
                f"{directory / index.path.relative_to(result.output_directory)}/",
                formatting.format_count(
                    index.file_count, _NOUNS_BY_KIND.get(index.kind, index.kind)
                ),
            ]
            for index in result.indexes
        ]
        print(formatting.format_table(rows))
    for excluded_file in result.excluded_files:
        formatting.print_note(f"excluded {excluded_file.file}: {excluded_file.reason}")
    if not result.files:
        fix = "Run `manybuild build` first."
        if result.nested_directories:
            fix = f"Merge its subdirectories: --merge {directory}/*/"
        raise ManybuildError(f"{directory} contains no artifact with a valid manifest", fix)
    return 0
