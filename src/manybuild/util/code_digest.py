"""Hashes of manybuild's code. Installations from two commits can report the same version."""

from functools import cache
from pathlib import Path

from manybuild.util.files import hash_file, hash_value

PACKAGE_DIRECTORY = Path(__file__).parents[1]


@cache
def get_code_digest(*patterns: str) -> str:
    """Hash the package's files that match the glob `patterns`: by default, all code and data."""
    digests: dict[str, str] = {}
    for pattern in patterns or ("**/*.py", "**/*.toml"):
        paths = list(PACKAGE_DIRECTORY.glob(pattern))
        assert paths, f"{pattern} matches no file in {PACKAGE_DIRECTORY}"
        digests |= {str(path.relative_to(PACKAGE_DIRECTORY)): hash_file(path) for path in paths}
    return hash_value(digests)[:12]
