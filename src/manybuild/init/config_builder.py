"""Accumulate settings, each with its reason, and render them as a manybuild.toml."""

import itertools
import re
import textwrap
from collections.abc import Iterable
from typing import Any

import tomlkit
from msgspec import Struct, field

from manybuild.config.load import get_setting_types

RuleCondition = tuple[tuple[str, str | tuple[str, ...]], ...]

_MAX_LINE_LENGTH = 100


class ConfigEntry(Struct, frozen=True):
    key: tuple[str, ...]  # As in ("build", "env", "FORCE_CUDA").
    value: Any
    reason: str = ""
    when: RuleCondition = ()


class ConfigBuilder(Struct):
    entries: list[ConfigEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Items for the user to review.

    def set_value(self, key: str, value: Any, reason: str = "", when: RuleCondition = ()) -> None:
        """Set the dotted `key` to `value`, unless it is already set for the condition `when`.

        Everything after the second dot of `key` is a single name.
        """
        parts = tuple(key.split(".", 2))
        if not any((entry.key, entry.when) == (parts, when) for entry in self.entries):
            self.entries.append(ConfigEntry(parts, value, reason, when))

    def extend_list(self, key: str, items: Iterable[str], reason: str) -> None:
        """Append `items` to the list `key`, for all variants."""
        parts = tuple(key.split("."))
        existing_entry = next(
            (entry for entry in self.entries if (entry.key, entry.when) == (parts, ())), None
        )
        if new_items := [
            item for item in items if not existing_entry or item not in existing_entry.value
        ]:
            if existing_entry:
                self.entries.remove(existing_entry)
                new_items, reason = (
                    [*existing_entry.value, *new_items],
                    "; ".join(
                        filter(None, dict.fromkeys([*existing_entry.reason.split("; "), reason]))
                    ),
                )
            self.set_value(key, list(dict.fromkeys(new_items)), reason)

    def add_note(self, text: str) -> None:
        if (text := _collapse_whitespace(text)) not in self.notes:
            self.notes.append(text)

    def render_toml(self) -> str:
        blocks = [
            [
                "# `manybuild plan` lists the variants, and `manybuild build` builds them.",
                "# `manybuild schema --link` enables editor completion for this file.",
            ]
        ]
        if self.notes:
            wrapped_notes = (
                textwrap.wrap(
                    note, _MAX_LINE_LENGTH, initial_indent="# - ", subsequent_indent="#   "
                )
                for note in self.notes
            )
            blocks.append(["# To review:", *itertools.chain(*wrapped_notes)])
        for table in ("matrix", *get_setting_types()):
            if entries := [
                entry for entry in self.entries if entry.key[0] == table and not entry.when
            ]:
                entries.sort(key=lambda entry: len(entry.key))
                blocks.append([f"[{table}]", *(_format_entry(entry, 1) for entry in entries)])
        for when in dict.fromkeys(entry.when for entry in self.entries if entry.when):
            condition = ", ".join(f"{axis} = {_format_toml_value(values)}" for axis, values in when)
            settings = (_format_entry(entry, 0) for entry in self.entries if entry.when == when)
            blocks.append(["[[rule]]", f"when = {{ {condition} }}", *settings])
        return "\n\n".join(map("\n".join, blocks)) + "\n"


def escape_braces(text: str) -> str:
    """Double the braces in `text`, so that they are not expanded as a template."""
    return text.replace("{", "{{").replace("}", "}}")


def _collapse_whitespace(text: str) -> str:
    return " ".join(
        "".join(character if character.isprintable() else " " for character in text).split()
    )


def _format_toml_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_toml_value, value))}]"
    if isinstance(value, str) and re.search(r'["\\]', value) and value.isprintable():
        return tomlkit.string(value, literal="'" not in value).as_string()
    return str(tomlkit.item(value).as_string())


def _format_entry(entry: ConfigEntry, depth: int) -> str:
    key = tomlkit.key(entry.key[depth:]).as_string()
    assignment = f"{key} = {_format_toml_value(entry.value)}"
    if len(assignment) > _MAX_LINE_LENGTH and isinstance(entry.value, list):
        assignment = "\n".join(
            [f"{key} = [", *(f"  {_format_toml_value(item)}," for item in entry.value), "]"]
        )
    if not (reason := _collapse_whitespace(entry.reason)):
        return assignment
    if len(commented_line := f"{assignment}  # {reason}") <= _MAX_LINE_LENGTH:
        return commented_line
    comment_lines = textwrap.wrap(
        reason, _MAX_LINE_LENGTH, initial_indent="# ", subsequent_indent="# "
    )
    return "\n".join([*comment_lines, assignment])
