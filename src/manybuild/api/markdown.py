"""Format Markdown, escaping untrusted text."""

import re
from collections.abc import Iterable, Sequence


def format_code_span(text: str) -> str:
    """Return `text` as a code span, in which no link, mention, tag or emphasis is parsed."""
    text = re.sub(r"[\x00-\x1f\x7f\x85\u2028\u2029]+", " ", text).strip()
    delimiter = _get_backtick_delimiter(text)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}" if text else ""


def format_code_block(text: str) -> str:
    """Return `text` as a fenced block whose fence does not occur in `text`."""
    fence = _get_backtick_delimiter(text).ljust(3, "`")
    return f"{fence}text\n{text}\n{fence}"


def _get_backtick_delimiter(text: str) -> str:
    return "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of `header` and `rows`. Cells are Markdown; only `|` is escaped."""
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows))
    header_line, *row_lines = (f"| {line} |" for line in lines)
    return "\n".join([header_line, "|---" * len(header) + "|", *row_lines])
