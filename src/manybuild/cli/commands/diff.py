"""`manybuild diff`"""

import argparse
import json
from collections.abc import Sequence

from msgspec import structs

from manybuild import api
from manybuild.api.markdown import format_code_span, format_markdown_table
from manybuild.cli import formatting, selection
from manybuild.errors import UsageError

_MAX_SHOWN_MEMBERS = 20  # Per collection. The JSON output is not truncated.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROJECT] A B | [PROJECT] --base REV [--expect GLOB] [options]"
    selection.add_arguments(parser)
    parser.add_argument(
        "operands", nargs="*", metavar="A B", help="two variant ids, artifacts or logs"
    )
    parser.add_argument(
        "--base", metavar="REV", help="compare the matrix with that of this git revision"
    )
    parser.add_argument(
        "--expect",
        action="append",
        metavar="GLOB",
        help="with --base: fail if a variant whose id does not match GLOB changed; may be repeated",
    )
    parser.add_argument("--markdown", action="store_true", help="print Markdown")


def run_command(arguments: argparse.Namespace) -> int:
    options = selection.parse_plan_options(arguments)
    if arguments.base is not None and not arguments.operands:
        return _print_revision_diff(api.diff_revision(arguments.base, options), arguments)
    positionals: list[str] = [arguments.project, *arguments.operands]
    if len(positionals) not in (2, 3) or arguments.base is not None or arguments.expect:
        raise UsageError(
            "diff requires either two operands or --base REV", "--expect requires --base."
        )
    project, first, second = [".", *positionals][-3:]
    result = api.diff_pair(first, second, structs.replace(options, project=project))
    if arguments.json:
        formatting.print_json(
            {"kind": result.kind, "a": first, "b": second, "changes": result.changes}
        )
    elif result.changes:
        print(_format_changes(result.changes, arguments.markdown))
    else:
        print(f"The {result.kind} do not differ.")
    return 0


def _print_revision_diff(result: api.MatrixChanges, arguments: argparse.Namespace) -> int:
    """Print `result`, and return the exit code."""
    unexpected_ids = result.find_unexpected_ids(arguments.expect or ["*"])
    if arguments.json:
        formatting.print_json(structs.asdict(result) | {"unexpected": unexpected_ids})
    else:
        print(_format_summary(result, unexpected_ids, arguments.markdown))
    if not unexpected_ids:
        return 0
    formatting.print_note(
        f"error: changed variants do not match --expect: {', '.join(unexpected_ids)}"
    )
    return 1


def _format_summary(result: api.MatrixChanges, unexpected_ids: list[str], as_markdown: bool) -> str:
    def format_id_list(title: str, ids: list[str]) -> str:
        if as_markdown:
            return f"**{title}:** {', '.join(map(format_code_span, ids))}"
        return f"{title}: {', '.join(ids)}"

    ids_by_changes: dict[tuple[api.Change, ...], list[str]] = {}
    for entry in result.changed:
        ids_by_changes.setdefault(tuple(entry.changes), []).append(entry.id)
    groups = {
        "Not expected": unexpected_ids,
        "Added": result.added,
        "Removed": result.removed,
        "Same artifact, new id": [f"{old} -> {new}" for old, new in result.renamed.items()],
    }
    blocks = [
        f"{formatting.format_count(len(result.added), 'variant')} added, "
        f"{len(result.removed)} removed, {len(result.changed)} changed, "
        f"{len(result.unchanged)} unchanged."
    ]
    blocks += [format_id_list(title, ids) for title, ids in groups.items() if ids]
    for changes, ids in ids_by_changes.items():
        blocks += [format_id_list("Changed", ids), _format_changes(changes, as_markdown)]
    return "\n\n".join(blocks)


def _format_changes(changes: Sequence[api.Change], as_markdown: bool) -> str:
    def format_side(value: object, members: tuple[str, ...]) -> list[str]:
        if value is not None:
            return [json.dumps(value, ensure_ascii=False)]
        items = list(members[:_MAX_SHOWN_MEMBERS])
        if omitted_count := len(members) - len(items):
            items.append(f"({omitted_count} more)")
        return items

    rows = [
        (
            change.key,
            format_side(change.before, change.removed),
            format_side(change.after, change.added),
        )
        for change in changes
    ]
    if as_markdown and rows:
        cells = [
            [" ".join(map(format_code_span, items)) for items in ([key], *sides)]
            for key, *sides in rows
        ]
        return format_markdown_table(["", "Before", "After"], cells)
    lines = []
    for key, old_items, new_items in rows:
        lines.append(key)
        lines += (f"  - {item}" for item in old_items)
        lines += (f"  + {item}" for item in new_items)
    return "\n".join(lines)
