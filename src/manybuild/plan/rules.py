"""Match rules against a variant, and merge their settings."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from manybuild.compat.accelerator import GPU_KINDS, AcceleratorKind
from manybuild.config.model import Config, Layer
from manybuild.errors import UsageError, format_suggestion
from manybuild.plan.axes import ABIS, ARCHS, BUILT_IN_AXES, normalize_axis_value

_VERSION = re.compile(r"\d+(\.\d+)*")
_RANGE_OPERATORS = ("<", ">", "=", "!", "~")
_IMPLICIT_KEYS = (*BUILT_IN_AXES, *GPU_KINDS)


def validate_conditions(config: Config, values: Mapping[str, Iterable[str]]) -> None:
    """Reject the rule conditions in `config` that can never match.

    Raise `UsageError` for such a condition. A version that is absent from `values`, the matrix's
    values by axis, is valid.
    """
    for layer in config.layers:
        for key, patterns in layer.when.items():
            location = config.format_setting(f"when.{key}", patterns, layer.origin)
            if key not in values and key not in _IMPLICIT_KEYS:
                raise UsageError(
                    f"a rule matches on {key}, which is not an axis",
                    location,
                    format_suggestion(key, dict.fromkeys([*values, *_IMPLICIT_KEYS])),
                )
            for pattern in patterns:
                if fix := _get_invalid_pattern_hint(
                    key, normalize_axis_value(key, pattern), list(values.get(key, ()))
                ):
                    raise UsageError(f"{key} can never match {pattern!r}", location, fix)


def _get_invalid_pattern_hint(key: str, pattern: str, values: list[str]) -> str | None:
    if pattern.startswith(_RANGE_OPERATORS):
        if key in ("accel", "abi", "arch"):
            return 'Ranges are for versions, as in when = { cuda = ">=12.8" }.'
        try:
            SpecifierSet(pattern)
        except InvalidSpecifier:
            return 'Write a range as ">=12.4" or ">=12.4,<13".'
        return None
    if re.search(r"[*?\[]", pattern) or any(
        _matches_pattern(key, pattern, value) for value in values
    ):
        return None
    if key in ("python", "torch", *GPU_KINDS):
        return (
            None if _VERSION.fullmatch(pattern.removesuffix("t")) else "Specify a version number."
        )
    choices_by_key = {"accel": tuple(map(str, AcceleratorKind)), "abi": ABIS, "arch": ARCHS}
    choices = choices_by_key.get(key, values)
    base_value = re.sub(r"-[\d.]+$", "", pattern) if key == "accel" else pattern
    return None if base_value in choices else format_suggestion(pattern, choices)


@cache
def _matches_pattern(key: str, pattern: str, value: str) -> bool:
    if pattern.startswith(_RANGE_OPERATORS):
        version = value.removesuffix("t")
        return bool(_VERSION.fullmatch(version)) and SpecifierSet(pattern).contains(version)
    pattern = normalize_axis_value(key, pattern)
    if fnmatchcase(value, pattern):
        return True
    if key == "accel" and value.startswith(pattern + "-"):
        return True
    return pattern[-1:].isdigit() and (value.startswith(pattern + ".") or value == pattern + "t")


def find_matching_layers(config: Config, variables: Mapping[str, str]) -> list[Layer]:
    return [
        layer
        for layer in config.layers
        if all(
            key in variables
            and any(_matches_pattern(key, pattern, variables[key]) for pattern in patterns)
            for key, patterns in layer.when.items()
        )
    ]


def merge_layers(
    layers: Iterable[Layer], defaults: Mapping[str, list[str]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the value of each key that `layers` set, and the origins of that value.

    `defaults` contains the lists that `add` extends when no layer has set them.
    """
    values: dict[str, Any] = {}
    origins: dict[str, list[str]] = {}
    for layer in layers:
        for key, value in layer.set.items():
            if isinstance(value, dict):
                values[key] = values.get(key, {}) | value
                origins.setdefault(key, []).append(layer.origin)
                origins.update({f"{key}.{name}": [layer.origin] for name in value})
            else:
                values[key], origins[key] = value, [layer.origin]
        for key, items in layer.add.items():
            current_items = values.get(key, defaults.get(key, ()))
            values[key] = [
                *([current_items] if isinstance(current_items, str) else current_items),
                *items,
            ]
            origins.setdefault(key, []).append(layer.origin)
    format_table_name = "[{}]".format
    return values, {
        key: ", ".join(name or format_table_name(key.split(".")[0]) for name in names)
        for key, names in origins.items()
    }
