"""The allow-list of compiler options, from `safe_options.toml`."""

import re
from functools import cache
from pathlib import Path

import msgspec

from manybuild.compile.errors import UncacheableError

_PREFIXES = {"gcc": "-", "gcc-features": "-f(?:no-)?", "nvcc": "-", "nvcc-tools": "--?"}


@cache
def _compile_pattern(list_name: str) -> re.Pattern[str]:
    content = Path(__file__).with_suffix(".toml").read_bytes()
    patterns = msgspec.toml.decode(content)[list_name]
    return re.compile(f"{_PREFIXES[list_name]}(?:{'|'.join(patterns)})")


def require_safe_option(option: str, *list_names: str) -> None:
    """Raise `UncacheableError` unless `option` is in one of the lists named `list_names`."""
    if not any(_compile_pattern(name).fullmatch(option) for name in list_names):
        raise UncacheableError(f"the option {option} is not known to be safe")
