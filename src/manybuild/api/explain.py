"""List the settings of each variant, with the origin of each value."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from manybuild.api.plan import PlanOptions, plan_matrix
from manybuild.config.load import get_setting_types
from manybuild.config.model import Config, Settings
from manybuild.plan.recipe import Recipe
from manybuild.plan.resolve import Variant


class ResolvedSetting(Struct, frozen=True, kw_only=True):
    key: str  # Such as `build.cxx-standard`. Each entry of a table has its own key.
    value: Any
    origin: str  # Such as `default`, `rule 2` or `--set`.
    detailed_origin: str  # `origin` with each rule's conditions, as in `rule 2 (accel cuda)`.
    is_static_default: bool  # Whether it is a default that does not depend on the variant.


class VariantExplanation(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    settings: tuple[ResolvedSetting, ...]


def explain_variants(options: PlanOptions | None = None) -> tuple[VariantExplanation, ...]:
    """Return every setting of each variant that `options` selects."""
    selection = plan_matrix(options)
    defaults = msgspec.to_builtins(Settings())

    def resolve_setting(key: str, value: Any, origin: str) -> ResolvedSetting:
        table, _, name = key.partition(".")
        is_default_value = not value or value == defaults[table].get(name)
        return ResolvedSetting(
            key=key,
            value=value,
            origin=origin,
            detailed_origin=_add_rule_conditions(origin, selection.config),
            is_static_default=origin == "default" and is_default_value,
        )

    return tuple(
        VariantExplanation(
            recipe=variant.recipe,
            settings=tuple(resolve_setting(*setting) for setting in _iterate_settings(variant)),
        )
        for variant in selection.selected_plan.variants
    )


def _add_rule_conditions(origin: str, config: Config) -> str:
    """Append each rule's conditions in `origin`, so that `rule 7` becomes `rule 7 (accel cuda)`."""

    def describe_rule(rule: re.Match[str]) -> str:
        when = next(layer.when for layer in config.layers if layer.origin == rule[0])
        conditions = ", ".join(f"{key} {' or '.join(values)}" for key, values in when.items())
        return f"{rule[0]} ({conditions or 'always'})"

    return re.sub(r"rule \d+", describe_rule, origin)


def _iterate_settings(variant: Variant) -> Iterator[tuple[str, Any, str]]:
    """Yield the key, value and origin of each setting of `variant`.

    The entries of a table are yielded separately, because they are merged separately.
    """
    recipe = msgspec.to_builtins(variant.recipe) | {"ci": msgspec.to_builtins(variant.ci)}
    for table in get_setting_types():
        for name, value in recipe[table].items():
            key = f"{table}.{name}"
            entries = (
                {f"{key}.{subkey}": item for subkey, item in value.items()}
                if isinstance(value, dict)
                else {}
            )
            for entry_key, entry_value in (entries or {key: value}).items():
                origin = variant.origins.get(entry_key, "default")
                if entry_key == "build.gpu-archs" and variant.excluded_gpu_archs:
                    origin += f", less {' '.join(variant.excluded_gpu_archs)}"
                yield entry_key, entry_value, origin
