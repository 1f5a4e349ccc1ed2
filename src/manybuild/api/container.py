"""The operations that run inside generated images.

They change the umask or the user of the process, so they are not part of the public API.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from manybuild.images import entry_point
from manybuild.images.build_context import INSTALL_ROOT
from manybuild.images.steps import parse_step
lazy from manybuild.images.install_stage import run_step


def install_image_step(step_json: str) -> Path:
    """Run the Dockerfile step `step_json`, and return the installation directory."""
    step = parse_step(step_json)
    run_step(step)
    return Path(INSTALL_ROOT)


def exec_builder_command(arguments: Sequence[str]) -> NoReturn:
    """Replace this process with `manybuild ARGUMENTS`, run as the owner of the mounted project."""
    entry_point.exec_manybuild(arguments)
