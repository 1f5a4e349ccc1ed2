"""Settings from the command line, which apply after every rule."""

import tomllib
from typing import Any

from manybuild.config import load
from manybuild.config.model import Layer
from manybuild.errors import UsageError


def parse_override(assignment: str) -> Layer:
    """Parse `assignment`, a `--set KEY=VALUE` argument, into a layer.

    The syntax is that of a line in a rule, so a finding's suggested fix is a valid argument. Quotes
    around a string value are optional.
    """
    key, separator, value = (part.strip() for part in assignment.partition("="))
    if not separator or "." not in key or key.startswith(("when.", "matrix.")):
        raise UsageError(
            f"--set {assignment} is not of the form TABLE.KEY=VALUE",
            "Write it like build.cxx-standard=17. To choose variants, use --only.",
        )
    try:
        return load.parse_rule(_parse_assignment(key, value), "--set")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"--set {assignment} is not valid TOML", str(error)) from None


def _parse_assignment(key: str, value: str) -> dict[str, Any]:
    try:
        return tomllib.loads(f"{key} = {value}")
    except tomllib.TOMLDecodeError:
        if value.startswith(("[", "'", '"')):
            raise
    document = table = tomllib.loads(f"{key} = 0")
    while isinstance(table[name := next(iter(table))], dict):
        table = table[name]
    table[name] = value
    return document
