"""The `build` options that select a shared cache and an artifact store."""

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sharing between hosts")
    for option, description in {
        "shared-cache": "share compiled objects through Redis, a directory or object storage",
        "store": "download and upload finished artifacts, using a directory or object storage",
    }.items():
        env_var = "MANYBUILD_" + option.upper().replace("-", "_")
        group.add_argument(
            f"--{option}",
            metavar="URL",
            default=os.environ.get(env_var, ""),
            help=f"{description} (or set {env_var})",
        )
    group.add_argument(
        "--read-only",
        action="store_true",
        default=os.environ.get("MANYBUILD_READ_ONLY", "").lower() not in ("", "0", "false", "no"),
        help="do not write to the shared cache, the artifact store or Bazel's remote cache "
        "(or set MANYBUILD_READ_ONLY=1)",
    )
