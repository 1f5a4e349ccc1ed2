"""The configuration's JSON schema for editors, derived from the model and the release data."""

from typing import Any

import msgspec

from manybuild.compat import gpu_archs
from manybuild.compat.accelerator import Accelerator, AcceleratorKind
from manybuild.compat.release_database import (
    CudaRelease,
    PythonRelease,
    ReleaseDatabase,
    RocmRelease,
    TorchRelease,
    load_default_releases,
)
from manybuild.config.model import Settings
from manybuild.plan import axes
from manybuild.plan.axes import list_python_values

Schema = dict[str, Any]

_AXIS_VALUE_SCHEMA: Schema = {"type": ["string", "integer"]}
_TEMPLATE_SCHEMA: Schema = {"type": "string", "pattern": r"\{"}
_AXIS_DESCRIPTIONS = {
    "python": "CPython versions, in quotes. `3.14t` is free-threaded.",
    "accel": "`cpu`, or a version of CUDA or ROCm.",
    "torch": "`2.9` for the newest 2.9.x, or exactly `2.6.0`.",
    "abi": "libstdc++'s dual ABI.",
    "arch": "CPU architecture. Default: the host's.",
}
_RELEASE_TYPES = {
    "cuda": CudaRelease,
    "rocm": RocmRelease,
    "torch": TorchRelease,
    "python": PythonRelease,
}


def generate_schema() -> Schema:
    """Return the schema in draft 7, the newest that all TOML language servers support."""
    releases = load_default_releases()
    _, model_schemas = msgspec.json.schema_components([Settings, *_RELEASE_TYPES.values()])
    tables = {
        field.name: _make_settings_schema(model_schemas[field.type.__name__], releases)
        for field in msgspec.structs.fields(Settings)
    }
    references = {name: {"$ref": f"#/definitions/{name}"} for name in tables}
    axis_values = _list_axis_values(releases)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "manybuild.toml",
        **_make_table_schema(
            {
                "matrix": _make_table_array_schema(
                    "matrix", "The variants: the Cartesian product of the axes' values."
                ),
                **references,
                "rule": _make_table_array_schema(
                    "rule", "Settings for the variants that match, applied in order."
                ),
                "facts": _make_facts_schema(model_schemas),
            }
        ),
        "definitions": {
            **tables,
            "matrix": _make_matrix_schema(axis_values),
            "rule": _make_rule_schema(tables, references, axis_values),
        },
    }


def _make_table_schema(properties: dict[str, Schema], description: str = "") -> Schema:
    annotations = {"description": description} if description else {}
    return {
        **annotations,
        "type": "object",
        "properties": properties,
        "additionalProperties": False,
    }


def _make_table_array_schema(name: str, description: str) -> Schema:
    reference = {"$ref": f"#/definitions/{name}"}
    return {"description": description, "anyOf": [reference, {"type": "array", "items": reference}]}


def _make_value_list_schema(suggestions: list[str]) -> Schema:
    """Return a schema for one value or a list of values, with `suggestions` for completion.

    Other values are valid too: an alias, or a release in [facts].
    """
    value_schema = (
        {"anyOf": [{"enum": suggestions}, _AXIS_VALUE_SCHEMA]}
        if suggestions
        else _AXIS_VALUE_SCHEMA
    )
    return {"anyOf": [{"type": "array", "items": value_schema, "minItems": 1}, value_schema]}


def _list_axis_values(releases: ReleaseDatabase) -> dict[str, list[str]]:
    return {
        "python": list_python_values(releases),
        "accel": [
            str(Accelerator(AcceleratorKind.CPU)),
            *(str(Accelerator(AcceleratorKind.CUDA, version)) for version in releases.cuda),
            *(str(Accelerator(AcceleratorKind.ROCM, version)) for version in releases.rocm),
        ],
        "torch": list(dict.fromkeys(version.rpartition(".")[0] for version in releases.torch)),
        "abi": list(axes.ABIS),
        "arch": list(axes.ARCHS),
    }


def _make_matrix_schema(values: dict[str, list[str]]) -> Schema:
    return {
        "type": "object",
        "properties": {
            a: {"description": _AXIS_DESCRIPTIONS[a], **_make_value_list_schema(values[a])}
            for a in axes.BUILT_IN_AXES
        },
        "additionalProperties": {
            "description": "A custom axis.",
            **_make_value_list_schema([]),
        },
        "propertyNames": {"not": {"enum": list(axes.RESERVED_AXIS_HINTS)}},
    }


def _make_rule_schema(
    tables: dict[str, Schema], references: dict[str, Schema], values: dict[str, list[str]]
) -> Schema:
    values = values | {"accel": ["cuda", "rocm", *values["accel"]], "cuda": [], "rocm": []}
    when = {
        "description": "Every key must match: a value, a glob, a version range, or any of a list.",
        "type": "object",
        "properties": {
            axis: _make_value_list_schema(suggestions) for axis, suggestions in values.items()
        },
        "additionalProperties": _make_value_list_schema([]),
    }
    list_schemas = {
        name: _make_table_schema(
            {
                key: alternative
                for key, setting in table["properties"].items()
                for alternative in setting.get("anyOf", [setting])
                if alternative.get("type") == "array"
            }
        )
        for name, table in tables.items()
    }
    skip = {
        "description": "Skip the matching variants. The value is the reason.",
        "type": "string",
        "minLength": 1,
    }
    return _make_table_schema(
        {
            "when": when,
            "skip": skip,
            "add": _make_table_schema(list_schemas, "Append to lists."),
            **references,
        }
    )


def _make_settings_schema(model_schema: Schema, releases: ReleaseDatabase) -> Schema:
    properties = {}
    for name, key_schema in model_schema["properties"].items():
        key_schema = _remove_null_type(key_schema)
        if name == "gpu-archs":
            known_archs = {
                t for release in (releases.cuda | releases.rocm).values() for t in release.gpu_archs
            }
            suggestions = [
                *gpu_archs.select_gpu_archs(list(known_archs), known_archs)[0],
                "local",
                "all",
            ]
            key_schema["items"] = {"anyOf": [{"enum": suggestions}, key_schema["items"]]}
        if key_schema.get("type") not in ("array", "object", "string") or "pattern" in key_schema:
            annotations = {
                keyword: key_schema.pop(keyword)
                for keyword in ("description", "default")
                if keyword in key_schema
            }
            key_schema = {
                **annotations,
                "anyOf": [*key_schema.get("anyOf", [key_schema]), _TEMPLATE_SCHEMA],
            }
        properties[name] = key_schema
    return _make_table_schema(properties, model_schema.get("description", ""))


def _remove_null_type(key_schema: Schema) -> Schema:
    """Return `key_schema` without null, because TOML has no null: the key is omitted instead."""
    key_schema = {
        keyword: value
        for keyword, value in key_schema.items()
        if (keyword, value) != ("default", None)
    }
    if "enum" in key_schema:
        key_schema["enum"] = [value for value in key_schema["enum"] if value is not None]
    if options := [option for option in key_schema.pop("anyOf", []) if option != {"type": "null"}]:
        key_schema |= options[0] if len(options) == 1 else {"anyOf": options}
    return key_schema


def _make_facts_schema(model_schemas: dict[str, Schema]) -> Schema:
    table_schemas = {}
    for table_name, release_type in _RELEASE_TYPES.items():
        # No key is required, since a table may override individual keys of a known release.
        keys = {
            k: _remove_null_type(v)
            for k, v in model_schemas[release_type.__name__]["properties"].items()
        }
        version_pattern = r"^\d+\.\d+\.\d+$" if table_name == "torch" else r"^\d+\.\d+$"
        table_schemas[table_name] = {
            "type": "object",
            "propertyNames": {"pattern": version_pattern},
            "additionalProperties": _make_table_schema(keys),
        }
    return _make_table_schema(
        table_schemas, "Additions and corrections to manybuild's release database."
    )
