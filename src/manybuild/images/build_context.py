"""Locate a project's files in the build context, which is all that an image build can access."""

import os
import re
from pathlib import Path

from msgspec import Struct

from manybuild.errors import UsageError

# Paths inside an image.
INSTALL_ROOT = "/opt/manybuild"
CACHE_DIRECTORY = f"{INSTALL_ROOT}/cache"
TOOL_DIRECTORY = f"{INSTALL_ROOT}/tool"
ENV_DIRECTORY = f"{INSTALL_ROOT}/env"
IMAGE_ID_FILE = f"{CACHE_DIRECTORY}/image-id"
PROJECT_MOUNT = "/project"


class BuildContext(Struct, frozen=True, kw_only=True):
    root_directory: Path
    project_name: str
    # The arguments that select the project and its settings, relative to the context.
    arguments: list[str]
    lock_path: str  # Empty if there is none.
    output_path: str


def get_context_relative_path(context_directory: Path, path: Path) -> str:
    resolved_path = path.resolve()
    if not resolved_path.is_relative_to(context_directory):
        raise UsageError(
            f"{path} is outside {context_directory}, the Docker build context",
            "Move it into the build context.",
        )
    return resolved_path.relative_to(context_directory).as_posix()


def format_copy_instruction(source: str, target: str) -> str:
    """Return a COPY instruction. Raise `UsageError` if `source` has a special character.

    COPY expands variables and globs even within quotes, and engines differ on escapes.
    """
    if match := re.search(r"[^\w .,+=@~/-]", source):
        raise UsageError(
            f"a Dockerfile cannot copy {source!r}",
            f"Rename it to remove the character {match[0]!r}.",
        )
    return f'COPY ["{os.path.join(".", source)}", "{target}"]'
