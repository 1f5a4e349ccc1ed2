"""Locate the cache: the configured directory, if compilers can handle its path."""

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

lazy from platformdirs import user_cache_path

from manybuild.errors import UsageError
from manybuild.util.files import hash_value

# Compilers, make and project scripts split or expand paths at most other characters, and conda
# packages limit the prefix to 255 characters.
_SAFE_PATH = re.compile(r"[A-Za-z0-9_/.@+-]{1,180}")
_FALLBACK_DIRECTORIES = ("/var/tmp", "/tmp")


def get_cache_root() -> Path:
    configured_path = os.environ.get("MANYBUILD_CACHE")
    root = Path(configured_path).expanduser() if configured_path else user_cache_path("manybuild")
    return _ensure_safe_path(root.resolve())


def _ensure_safe_path(directory: Path) -> Path:
    """Return `directory` if its path is safe for build tools, else a private substitute.

    A symlink would not work, because tools resolve their own paths and working directories.
    """
    if sys.platform != "linux" or _SAFE_PATH.fullmatch(str(directory)):
        return directory
    for fallback_directory in _FALLBACK_DIRECTORIES:
        user_directory = Path(fallback_directory, f"manybuild-{os.geteuid()}")
        with suppress(OSError):
            if os.statvfs(fallback_directory).f_flag & os.ST_NOEXEC:
                continue
            user_directory.mkdir(mode=0o700, exist_ok=True)
            # Another user could have created it first, and manybuild runs executables from it.
            status = user_directory.lstat()
            if (status.st_uid, status.st_mode & ~stat.S_ISGID) == (os.geteuid(), 0o40700):
                return user_directory.resolve() / hash_value(os.fsencode(directory))[:8]
    raise UsageError(
        f"the cache path {directory} is unsafe for build tools, and no private directory can be "
        f"created in {' or '.join(_FALLBACK_DIRECTORIES)}",
        "Set MANYBUILD_CACHE to a path of at most 180 characters: letters, digits and _ / . @ + -",
    )
