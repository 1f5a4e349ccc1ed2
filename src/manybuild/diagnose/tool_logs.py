"""Redact and list the logs that CMake, meson and configure write to a variant's directory.

The logs can contain the values of `build.secrets`, which are only available during the build. The
build writes redacted copies, and retains the originals for `manybuild shell`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manybuild.plan.recipe import Recipe
from manybuild.util.files import remove_tree
from manybuild.util.variant_log import VariantLog

_TOOL_LOG_NAMES = (
    *("CMakeCache.txt", "CMakeConfigureLog.yaml", "CMakeError.log", "CMakeOutput.log"),
    *("meson-log.txt", "config.log"),
)
_REDACTED_DIRECTORY = "redacted-logs"


@contextmanager
def redact_on_exit(variant_directory: Path, recipe: Recipe) -> Iterator[None]:
    """On exit, write redacted copies of the logs in `variant_directory` if `recipe` has secrets."""
    if not recipe.build.secrets:
        yield
        return
    redacted_directory = variant_directory / _REDACTED_DIRECTORY
    remove_tree(redacted_directory)
    # If the process is killed, the empty directory still prevents listing the unredacted logs.
    redacted_directory.mkdir()
    try:
        yield
    finally:
        with suppress(OSError):  # An OSError must not mask the build's exception.
            for name, path in _list_logs(variant_directory):
                VariantLog(
                    redacted_directory / name, secret_names=recipe.build.secrets
                ).write_chunks([path.read_bytes()])


def list_shareable_logs(variant_directory: Path, recipe: Recipe) -> list[tuple[Path, Path]]:
    """Return (name relative to `variant_directory`, path) for each log that has no secrets."""
    redacted_directory = variant_directory / _REDACTED_DIRECTORY
    return _list_logs(
        redacted_directory
        if recipe.build.secrets or redacted_directory.exists()
        else variant_directory
    )


def _list_logs(directory: Path) -> list[tuple[Path, Path]]:
    return [
        (path.relative_to(directory), path)
        for path in sorted(directory.rglob("*"))
        if path.name in _TOOL_LOG_NAMES and path.is_file(follow_symlinks=False)
    ]
