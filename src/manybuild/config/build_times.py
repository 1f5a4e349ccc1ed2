"""`manybuild.times`: each variant's build time. It is committed, so it is equal on all hosts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from manybuild.config.load import read_toml
from manybuild.errors import UsageError
from manybuild.util.files import write_atomic
from manybuild.util.versioned_file import require_supported_version

FORMAT_VERSION = 1
BUILD_TIMES_FILENAME = "manybuild.times"
_FILE_HEADER = b"# Written by `manybuild ci times`, to balance shards. Commit it.\n"


class _BuildTimesFile(Struct):
    version: int
    seconds: dict[str, Annotated[float, Meta(ge=0, le=1e9)]] = {}


def read_build_times(path: Path) -> dict[str, int]:
    """Read each variant's build time from `path`.

    Times are integer seconds, so that floating-point rounding cannot assign a variant to different
    shards on different hosts.
    """
    if not path.exists():
        return {}
    document = read_toml(path)
    require_supported_version(path, document.get("version"), FORMAT_VERSION)
    try:
        return {
            variant_id: round(seconds)
            for variant_id, seconds in msgspec.convert(document, _BuildTimesFile).seconds.items()
        }
    except msgspec.ValidationError as error:
        fix = "Delete it, and run manybuild ci times."
        raise UsageError(f"{path} is not a valid build times file", str(error), fix) from None


def write_build_times(path: Path, seconds: Mapping[str, int]) -> None:
    write_atomic(
        path,
        _FILE_HEADER
        + msgspec.toml.encode(_BuildTimesFile(FORMAT_VERSION, dict(sorted(seconds.items())))),
    )
