"""The glibc release that introduced each symbol, independent of the host's libc."""

from functools import cache
from pathlib import Path

import msgspec

# Written by scripts/write_glibc_symbols.py. Symbols older than 2.17 are listed under 2.17.
DATA_FILE = Path(__file__).with_name("glibc_symbols.json")
# Before glibc 2.33 exported these, the linker resolved them from libc_nonshared.a.
NONSHARED_SYMBOLS = frozenset(
    [
        *("stat", "stat64", "fstat", "fstat64", "lstat", "lstat64", "fstatat", "fstatat64"),
        *("mknod", "mknodat"),
    ]
)


@cache
def _load_releases() -> dict[str, str]:
    symbols_by_release = msgspec.json.decode(DATA_FILE.read_bytes(), type=dict[str, list[str]])
    return {name: release for release, names in symbols_by_release.items() for name in names}


def get_first_release(symbol: str) -> str | None:
    """Return the first glibc that exports `symbol`, or None if none does."""
    return _load_releases().get(symbol)
