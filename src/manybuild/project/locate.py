"""Resolve the PROJECT argument (a directory, an sdist or a git URL) to a local directory."""

import os
import re
from pathlib import Path

from msgspec import Struct

from manybuild.errors import UsageError
from manybuild.util.redaction import strip_url_credentials
lazy from manybuild.cache.directory import Cache
lazy from manybuild.cache.inventory import COMPLETE_MARKER
lazy from manybuild.project.clone import check_out_ref
lazy from manybuild.project.unpack import extract_archive, validate_archive
lazy from manybuild.util.files import hash_file, hash_value

DEFAULT_OUTPUT_NAME = "dist"
_GIT_URL = re.compile(r"(git\+)?(https?|ssh|git|file)://|[\w.-]+@[\w.-]+:")


class Project(Struct, frozen=True, kw_only=True):
    directory: Path
    origin: str  # The PROJECT argument, without credentials.
    base_directory: Path  # The parent of the default output directory.
    is_sdist: bool = False

    @property
    def name(self) -> str:
        """The fallback project name: the base name of the directory, archive or repository."""
        return re.sub(r"(\.git)?([@#].*)?$", "", self.origin.rstrip("/").rpartition("/")[2])

    @property
    def default_output_directory(self) -> Path:
        return self.base_directory / DEFAULT_OUTPUT_NAME

    def get_output_directory(self, requested_directory: str | Path | None) -> Path:
        """Return `requested_directory`, or else the default, with symlinks resolved."""
        return Path(requested_directory or self.default_output_directory).resolve()

    @property
    def is_local_directory(self) -> bool:
        """Whether this is the user's directory, not a cached sdist or clone."""
        return self.directory == self.base_directory

    def require_config_directory(self, description: str, config_file: Path | None) -> None:
        """Raise `UsageError` if the project is an sdist or a git URL and `config_file` is None.

        `description` identifies, in the error message, the files to store in the configuration
        file's directory.
        """
        if not self.is_local_directory and not config_file:
            raise UsageError(
                f"an sdist or a git URL has no directory in which to store {description}",
                "Pass --config FILE, with a configuration file in a writable directory.",
            )

    @property
    def cache_key(self) -> str:
        """The name of this project's directories in the cache."""
        return _get_cache_key(self.origin)


def _get_cache_key(origin: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", origin.rstrip("/").rpartition("/")[2]).strip("-")
    return f"{name[:30] or 'project'}-{hash_value(os.fsencode(origin))[:10]}"


def get_project_cache_key(argument: str) -> str:
    """Return the `Project.cache_key` of `argument` without fetching or unpacking it."""
    return _get_cache_key(_normalize_origin(argument))


def _normalize_origin(argument: str) -> str:
    if _GIT_URL.match(argument):
        return strip_url_credentials(argument)
    return str(Path(argument).expanduser().resolve())


def locate_project(argument: str) -> Project:
    origin = _normalize_origin(argument)
    if _GIT_URL.match(argument):
        return Project(
            directory=_clone_project(argument, _get_cache_key(origin)),
            origin=origin,
            base_directory=Path.cwd(),
        )
    path = Path(origin)
    if path.is_dir():
        return Project(directory=path, origin=origin, base_directory=path)
    if not path.exists():
        raise UsageError(f"{argument} does not exist", "Pass a directory, an sdist or a git URL.")

    def extract_sdist(directory: Path) -> None:
        validate_archive(path)
        extract_archive(path, directory)

    cache = Cache.from_environment()
    sdist_directory = cache.get_or_create(
        cache.sources_directory / f"sdist-{hash_file(path)[:16]}", extract_sdist
    )
    top_level_entries = [
        entry for entry in sdist_directory.iterdir() if entry.name != COMPLETE_MARKER
    ]
    directory = (
        top_level_entries[0]
        if len(top_level_entries) == 1 and top_level_entries[0].is_dir()
        else sdist_directory
    )
    return Project(directory=directory, origin=origin, base_directory=Path.cwd(), is_sdist=True)


def _clone_project(argument: str, cache_key: str) -> Path:
    """Check out `argument`, in pip's syntax `URL[@REF][#subdirectory=DIR]`."""
    url, _, fragment = argument.removeprefix("git+").partition("#")
    ref, subdirectory = "HEAD", fragment.removeprefix("subdirectory=")
    if match := re.fullmatch(r"(\w+://[^/]*/[^@]*|[^@/]+@[^:]+:[^@]*)@(.+)", url):
        url, ref = match[1], match[2]
    cache = Cache.from_environment()
    clone_directory = cache.sources_directory / cache_key
    with cache.acquire_lock(f"clone-{cache_key}"):
        check_out_ref(url, ref, clone_directory)
    project_directory = (clone_directory / subdirectory).resolve()
    if not project_directory.is_dir() or not project_directory.is_relative_to(clone_directory):
        raise UsageError(
            f"the repository has no directory {subdirectory}", "Write URL@REF#subdirectory=DIR."
        )
    return project_directory
