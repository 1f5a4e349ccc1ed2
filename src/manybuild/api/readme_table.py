"""The README's table of variants, as Markdown between two marker comments."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from manybuild.api import markdown
from manybuild.ci.readme import VERSION_PLACEHOLDER, InstallRow
from manybuild.errors import UsageError

START_MARKER, END_MARKER = "<!-- manybuild variants -->", "<!-- end of manybuild variants -->"


def format_variant_table(rows: Sequence[InstallRow]) -> str:
    def format_code_spans(values: Sequence[str], separator: str = " ") -> str:
        return separator.join(map(markdown.format_code_span, values))

    def format_install_cell(row: InstallRow) -> str:
        link = f"[archives]({quote(row.archives_url, ':/%@+')})" if row.archives_url else ""
        return "<br>".join(filter(None, [format_code_spans(row.commands, "<br>"), link]))

    def format_axes(row: InstallRow) -> list[str]:
        labels = [
            value if axis in ("accel", "abi") else f"{axis} {value}"
            for axis, value in row.axes.items()
        ]
        return labels or ["cpu"]

    columns = {
        "Variant": [format_code_spans(format_axes(row)) for row in rows],
        "Python": [", ".join(row.pythons) for row in rows],
        "Linux": [row.arch for row in rows],
        "GPU architectures": [", ".join(row.gpu_archs) for row in rows],
        "Install": [format_install_cell(row) for row in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = markdown.format_markdown_table(list(columns), zip(*columns.values(), strict=True))
    if any(f"=={VERSION_PLACEHOLDER}" in command for row in rows for command in row.commands):
        table += f"\n\nReplace `{VERSION_PLACEHOLDER}` with the version to install."
    return f"{START_MARKER}\n\n{table}\n\n{END_MARKER}\n"


def _find_markers(text: str) -> list[re.Match[str]]:
    return list(re.finditer(rf"^ *({START_MARKER}|{END_MARKER})[ \t]*$\n?", text, re.MULTILINE))


def has_table_markers(text: str) -> bool:
    return bool(_find_markers(text))


def insert_table(table: str, text: str, path: Path) -> str:
    """Return `text` with `table` replacing the marked block or a lone start marker.

    Without markers, `table` is appended. `path` is used in error messages.
    """
    markers = _find_markers(text)
    if not markers:
        return text.rstrip("\n") + "\n\n" + table if text else table
    if [marker[1] for marker in markers] not in ([START_MARKER], [START_MARKER, END_MARKER]):
        line_numbers = ", ".join(str(text.count("\n", 0, marker.start()) + 1) for marker in markers)
        raise UsageError(
            f"the markers in {path} do not enclose one table (lines {line_numbers})",
            f"Keep one {START_MARKER}, and one {END_MARKER} after it.",
        )
    return text[: markers[0].start()] + table + text[markers[-1].end() :]
