"""The arguments of `build --local`."""

import argparse
import re
from pathlib import Path

from manybuild import api
from manybuild.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("building for this host")
    group.add_argument(
        "--local",
        action="store_true",
        help="build one variant, for your Python environment, its torch and your GPUs",
    )
    group.add_argument(
        "--install", action="store_true", help="with --local: install the built wheel"
    )
    group.add_argument(
        "--python",
        type=Path,
        metavar="PATH",
        help="the interpreter to build for (default: that of the active environment)",
    )
    group.add_argument(
        "--gpu-archs",
        metavar="LIST",
        help="GPU architectures to build for, as in 8.6,9.0 (default: those of your GPUs)",
    )


def parse_local_options(arguments: argparse.Namespace) -> api.LocalOptions | None:
    """Return the `LocalOptions` in `arguments`, or None if `--local` is not set.

    Raise `UsageError` if `--install`, `--python` or `--gpu-archs` is set without `--local`.
    """
    if arguments.local:
        gpu_archs = re.findall(r"[^,;\s]+", arguments.gpu_archs or "")
        return api.LocalOptions(python=arguments.python, gpu_archs=gpu_archs)
    for name in ("install", "python", "gpu_archs"):
        if getattr(arguments, name):
            raise UsageError(f"--{name.replace('_', '-')} requires --local")
    return None
