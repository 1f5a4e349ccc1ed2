"""Reject `[ci]` settings that are inconsistent, or that a CI system would misinterpret."""

import re
from collections.abc import Iterator, Mapping, Sequence

from manybuild.config.ci import CiSettings, to_string_tuple
from manybuild.config.model import Config
from manybuild.errors import UsageError, format_suggestion
from manybuild.plan.resolve import Variant
from manybuild.publish import pypi_rules

_PIPELINE_WIDE_KEYS = (
    "shards",
    "cache_size",
    "branches",
    "tags",
    "files",
    "require_gpu_tests",
    "max_size",
    "max_project_size",
    "check_url",
)

# These values appear where a CI system expands variables or patterns, and no quoting works on all
# systems.
_LABEL_RULE = (r"\w([\w .:/@=+-]*[\w.])?", "Use letters, digits, spaces and . : / @ = + - _.")
_IMAGE_RULE = (r"\w[\w.:/@-]*", "Use an image reference, such as python:3.15.")
_REF_RULE = (
    r"[\w*][\w./*-]*",
    "Use letters, digits and . / - _, with * as a wildcard that excludes /.",
)
_ENV_NAME_RULE = (
    r"(?!(SHARD|TIME_LIMIT|BASE)$)[A-Za-z_]\w*",
    "Use letters, digits and _. The names SHARD, TIME_LIMIT and BASE are reserved.",
)
_URL_RULE = (r"(?i:https?)://[!-~]+", "Use a URL such as https://HOST/simple/.")
_TEXT_RULE = (r"[^\x00-\x08\x0b-\x1f\x7f]*", "Remove the control characters.")


def _list_validated_values(ci: CiSettings) -> Iterator[tuple[str, Sequence[str], tuple[str, str]]]:
    yield "ci.runner", to_string_tuple(ci.runner), _LABEL_RULE
    yield "ci.gpu-runner", to_string_tuple(ci.gpu_runner), _LABEL_RULE
    yield "ci.image", [ci.image], _IMAGE_RULE
    yield "ci.branches", ci.branches, _REF_RULE
    yield "ci.tags", ci.tags, _REF_RULE
    yield "ci.secrets", ci.secrets, _ENV_NAME_RULE
    yield "ci.publish-secrets", ci.publish_secrets, _ENV_NAME_RULE
    yield "ci.env", list(ci.env), _ENV_NAME_RULE
    yield "ci.env", [str(value) for value in ci.env.values()], _TEXT_RULE
    yield "ci.publish", to_string_tuple(ci.publish), _TEXT_RULE
    yield "ci.check-url", list(ci.check_url.values()), _URL_RULE
    for name in ("install", "python", "before"):
        yield f"ci.{name}", [getattr(ci, name)], _TEXT_RULE


def get_target_tables(ci: CiSettings) -> dict[str, Mapping[str, str | int]]:
    """Return the settings that have a value for each target, by the name of `publish`'s option."""
    return {
        "max-size": ci.max_size,
        "max-project-size": ci.max_project_size,
        "check-url": ci.check_url,
    }


def validate_ci_settings(
    config: Config, variants: Sequence[Variant], common_settings: CiSettings
) -> None:
    first_variant = variants[0]
    for variant in variants:
        _check_name_for_pypi(variant, config)
        for name in _PIPELINE_WIDE_KEYS:
            if getattr(variant.ci, name) != getattr(first_variant.ci, name):
                key = f"ci.{name.replace('_', '-')}"
                raise UsageError(
                    f"{key} applies to the whole pipeline, and differs between "
                    f"{first_variant.recipe.id} and {variant.recipe.id}",
                    config.format_setting(key),
                    "Set it only in [ci].",
                )
    distinct_settings = {
        repr(ci): ci for ci in (common_settings, *(variant.ci for variant in variants))
    }
    secrets = sorted({name for variant in variants for name in variant.recipe.build.secrets})
    entries = [entry for ci in distinct_settings.values() for entry in _list_validated_values(ci)]
    for key, values, (pattern, fix) in [*entries, ("build.secrets", secrets, _ENV_NAME_RULE)]:
        for value in values:
            if not re.fullmatch(pattern, value, re.ASCII):
                raise UsageError(
                    f"{key} has the invalid value {value!r}", config.format_setting(key), fix
                )
    if not first_variant.ci.tags and any(variant.ci.publish for variant in variants):
        raise UsageError(
            "ci.tags is empty, so nothing would be published", config.format_setting("ci.tags")
        )
    _check_target_tables(config, variants)


def _check_target_tables(config: Config, variants: Sequence[Variant]) -> None:
    targets = {
        target: None for variant in variants for target in to_string_tuple(variant.ci.publish)
    }
    valid_keys = {
        "max-size": list(targets),
        "max-project-size": [target for target in targets if target in pypi_rules.UPLOAD_URLS],
        "check-url": list(filter(pypi_rules.is_index_server, targets)),
    }
    for name, table in get_target_tables(variants[0].ci).items():
        for key in table:
            if key not in valid_keys[name]:
                raise UsageError(
                    f"ci.{name} has the key {key!r}, which is not a target in ci.publish "
                    f"that --{name} applies to",
                    config.format_setting(f"ci.{name}"),
                    format_suggestion(key, valid_keys[name])
                    if valid_keys[name]
                    else "Remove the key.",
                )


def _check_name_for_pypi(variant: Variant, config: Config) -> None:
    """Raise `UsageError` if `variant` would be published to PyPI with a local version."""
    recipe = variant.recipe
    to_pypi = pypi_rules.UPLOAD_URLS.keys() & to_string_tuple(variant.ci.publish)
    if to_pypi and recipe.label and recipe.package.naming == "local":
        raise UsageError(
            f"{recipe.id} would be published with +{recipe.label} in its version, "
            "which PyPI rejects",
            config.format_setting("ci.publish", variant.ci.publish),
            'Set package.naming = "suffix", or use a rule to publish only '
            "the variants of package.default to PyPI.",
        )
