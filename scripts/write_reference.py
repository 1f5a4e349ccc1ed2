"""Generate the settings table from the config model, and the command reference from the parsers."""

import argparse
import re
from importlib import import_module
from pathlib import Path

import msgspec
from msgspec import inspect

from manybuild.api import markdown
from manybuild.cli import main, selection
from manybuild.cli.examples import EXAMPLES
from manybuild.config.model import Settings

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
TABLE_HEADER = ("Argument", "Meaning")
INTRODUCTION = """\
# Commands

<!-- Written by scripts/write_reference.py. -->

{index}

Every command takes `--help`, and `--json`, which writes only JSON to standard output.
`-v` (`--verbose`) logs each action to standard error, and `-vv` also logs each subprocess.
The exit status is 0 on success, 1 if a build or a check failed, and 2 for a usage or
configuration error.

## Projects and variants

{shared}

A git URL uses pip's syntax: `git+https://host/repo@REF#subdirectory=DIR`."""


def format_type(type_info: inspect.Type) -> str:
    match type_info:
        case inspect.Metadata():
            return format_type(type_info.type)
        case inspect.UnionType():
            member_types = (t for t in type_info.types if not isinstance(t, inspect.NoneType))
            return " or ".join(map(format_type, member_types))
        case inspect.LiteralType():
            return ", ".join(
                f"`{msgspec.json.encode(value).decode()}`" for value in type_info.values
            )
        case inspect.VarTupleType():
            return (
                "list"
                if isinstance(type_info.item_type, inspect.StrType)
                else f"list of {format_type(type_info.item_type)}"
            )
    names = {"Str": "string", "Int": "integer", "Bool": "boolean", "Dict": "table"}
    return names[type(type_info).__name__.removesuffix("Type")]


def format_settings_table() -> str:
    rows = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for section in inspect.type_info(Settings).fields:
        for key in section.type.fields:
            has_default = key.default not in (msgspec.NODEFAULT, None, "", ())
            default = f"`{msgspec.json.encode(key.default).decode()}`" if has_default else ""
            description = key.type.extra_json_schema["description"]
            name = f"{section.name}.{key.encode_name}"
            rows.append(f"| `{name}` | {format_type(key.type)} | {default} | {description} |")
    return "\n".join(rows) + "\n"


def format_option(action: argparse.Action) -> tuple[str, str]:
    choices = "|".join(map(str, action.choices or ()))
    value = "" if action.nargs == 0 else action.metavar or choices or action.dest.upper()
    if action.nargs == "+":
        value += "..."
    usage = " ".join(filter(None, [", ".join(action.option_strings), value]))
    # Help is plain text, so escape what Markdown would parse as emphasis or tags.
    return f"`{usage}`", re.sub(r"([*<_])", r"\\\1", (action.help or "").replace("%%", "%"))


def list_options(parser: argparse.ArgumentParser) -> list[tuple[str, str]]:
    return [format_option(action) for action in parser._actions if action.dest != "help"]


def format_command_section(name: str, shared_options: list[tuple[str, str]]) -> str:
    import_module(f"manybuild.cli.commands.{name}").add_arguments(
        parser := argparse.ArgumentParser()
    )
    rows, summary = list_options(parser), main.COMMANDS[name]
    text = f"{summary[0].upper()}{summary[1:]}."
    if set(shared_options) <= set(rows):
        rows = [row for row in rows if row not in shared_options]
        text += " It takes [a project and its variants](#projects-and-variants)."
    examples = {
        f"manybuild {arguments}": description for arguments, description in EXAMPLES[name].items()
    }
    width = max(map(len, examples))
    lines = [
        f"{command_line:{width}}  # {description}" for command_line, description in examples.items()
    ]
    table = markdown.format_markdown_table(TABLE_HEADER, rows) if rows else ""
    parts = [f"## {name}", text, table]
    return "\n\n".join(filter(None, [*parts, "\n".join(["```sh", *lines, "```"])]))


def format_commands_page() -> str:
    selection.add_arguments(parser := argparse.ArgumentParser())
    shared_options = list_options(parser)
    index = [(f"[`{name}`](#{name})", summary) for name, summary in main.COMMANDS.items()]
    introduction = INTRODUCTION.format(
        index=markdown.format_markdown_table(("Command", "Description"), index),
        shared=markdown.format_markdown_table(TABLE_HEADER, shared_options),
    )
    return (
        "\n\n".join(
            [
                introduction,
                *(format_command_section(name, shared_options) for name in main.COMMANDS),
            ]
        )
        + "\n"
    )


def generate_pages() -> dict[Path, str]:
    settings = (DOCS_DIRECTORY / "configuration.md").read_text("utf-8")
    settings = re.sub(
        r"\| Key \| Type \|.*\n(\|.*\n)*", lambda _: format_settings_table(), settings
    )
    return {
        DOCS_DIRECTORY / "configuration.md": settings,
        DOCS_DIRECTORY / "commands.md": format_commands_page(),
    }


if __name__ == "__main__":
    for path, text in generate_pages().items():
        path.write_text(text, "utf-8")
