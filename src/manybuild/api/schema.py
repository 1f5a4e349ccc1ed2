"""Write the configuration's JSON Schema, and reference it in the configuration file."""

import codecs
import re
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from manybuild.errors import UsageError
from manybuild.plan.schema import generate_schema
from manybuild.util.files import open_atomic, write_atomic

SCHEMA_FILENAME = "manybuild.schema.json"


class SchemaLink(Struct, frozen=True, kw_only=True):
    schema_file: Path
    config_file: Path


def link_schema(config: str | Path = "manybuild.toml") -> SchemaLink:
    """Write the schema to the directory of `config`, and add a `#:schema` directive to `config`."""
    config_file = Path(config).resolve()
    if config_file.name == "pyproject.toml":
        raise UsageError(
            f"cannot link {config}: the directive would replace the schema of pyproject.toml",
            "Move [tool.manybuild] to manybuild.toml.",
        )
    if not config_file.is_file():
        raise UsageError(f"{config} is not a file", "Create it with `manybuild init`.")
    schema_file = config_file.with_name(SCHEMA_FILENAME)
    write_atomic(schema_file, msgspec.json.format(msgspec.json.encode(generate_schema())) + b"\n")
    content = config_file.read_bytes()
    body = re.sub(rb"\A#:schema .*\n", b"", content.removeprefix(codecs.BOM_UTF8))
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    if (new_content := f"#:schema ./{SCHEMA_FILENAME}".encode() + newline + body) != content:
        with open_atomic(config_file) as temp_path:
            temp_path.write_bytes(new_content)
            shutil.copymode(config_file, temp_path)
    return SchemaLink(schema_file=schema_file, config_file=config_file)
