"""`manybuild cache`"""

import argparse

from manybuild import api
from manybuild.cli import formatting
from manybuild.cli.formatting import format_size, print_notice

_LABELS_BY_KIND = {"build folders": "build directories"}  # The kinds are JSON keys.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune",
        nargs="?",
        const="",
        metavar="SIZE",
        help="evict the least recently used entries, down to SIZE (default: the size limit)",
    )


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.prune is not None:
        evicted_paths = api.prune_cache(arguments.prune, on_event=print_notice)
        formatting.print_note(f"removed {formatting.format_count(len(evicted_paths), 'item')}")
    usage = api.get_cache_usage(on_event=print_notice)
    if arguments.json:
        formatting.print_json(
            {
                "path": usage.path,
                "size": usage.total_bytes,
                "limit": usage.limit_bytes,
                "parts": usage.bytes_by_kind,
            }
        )
        return 0
    rows = [
        (_LABELS_BY_KIND.get(kind, kind), format_size(size))
        for kind, size in usage.bytes_by_kind.items()
    ]
    total = f"{format_size(usage.total_bytes)} of {format_size(usage.limit_bytes)}"
    rows.append(("total", f"{total}; hard-linked files are counted once"))
    print(f"{usage.path}\n{formatting.format_table(rows, '  ')}")
    return 0
