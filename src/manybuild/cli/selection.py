"""The arguments that select a project and a subset of its variants."""

import argparse
import re
from pathlib import Path

from manybuild import api
from manybuild.cli import local


def add_project_argument(parser: argparse.ArgumentParser, name: str = "project") -> None:
    parser.add_argument(
        name,
        nargs=None if name.startswith("-") else "?",
        default=".",
        metavar="PROJECT",
        help="a directory, an sdist or a git URL (default: the current directory)",
    )


def add_arguments(parser: argparse.ArgumentParser, project_argument: str = "project") -> None:
    add_project_argument(parser, project_argument)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="use this configuration file instead of the project's",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting for this run, as in build.cxx-standard=17; may be repeated",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="select the variants whose id matches GLOB, as in 'cp312-*'; may be repeated",
    )
    parser.add_argument(
        "--shard",
        type=_parse_shard,
        metavar="I/N",
        help="select the Ith of N shards of about equal build time, for N hosts; I starts at 1",
    )


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])


def parse_plan_options(arguments: argparse.Namespace) -> api.PlanOptions:
    """Convert the arguments of `add_arguments`, and `--nightly` and `--local` if present."""
    return api.PlanOptions(
        project=arguments.project or ".",
        config=arguments.config,
        overrides=arguments.set,
        only=arguments.only,
        shard=arguments.shard,
        nightly=getattr(arguments, "nightly", False),
        local=local.parse_local_options(arguments) if "local" in arguments else None,
    )
