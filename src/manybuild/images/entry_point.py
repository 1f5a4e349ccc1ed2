"""The entry point of a builder image: `manybuild container run`."""

import os
import pwd
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from manybuild.errors import UsageError
from manybuild.images.build_context import CACHE_DIRECTORY, IMAGE_ID_FILE, TOOL_DIRECTORY
from manybuild.toolchain.image import INSIDE_IMAGE_ENV_VAR


def exec_manybuild(arguments: Sequence[str]) -> NoReturn:
    """Replace this process with `manybuild ARGUMENTS`, using the image's cache, git and CAs."""
    fallback_directory = f"{TOOL_DIRECTORY}/fallback"
    if not os.path.isdir(fallback_directory):
        raise UsageError(
            f"container run requires a builder image, and {fallback_directory} does not exist",
            "Generate a builder Dockerfile with `manybuild image builder`.",
        )
    env = dict(os.environ)
    env.setdefault("MANYBUILD_CACHE", CACHE_DIRECTORY)
    env.setdefault("SSL_CERT_FILE", f"{fallback_directory}/certificates.pem")
    env["PATH"] = f"{env.get('PATH', os.defpath)}:{fallback_directory}"
    # A tag is mutable, so each image built on a `toolchain.image` has a separate id.
    if os.path.exists(IMAGE_ID_FILE):
        env[INSIDE_IMAGE_ENV_VAR] = f"builder:{Path(IMAGE_ID_FILE).read_text().strip()}"
    # Otherwise root would own the artifacts, and git would reject the repository.
    project_stat = os.stat(".")
    if os.getuid() == 0 and project_stat.st_uid != 0:
        env["HOME"] = _switch_user(project_stat.st_uid, project_stat.st_gid)
    os.execve(sys.executable, [sys.executable, "-I", "-m", "manybuild", *arguments], env)


def _switch_user(uid: int, gid: int) -> str:
    """Switch this process to `uid` and `gid`, and return a new home directory for that user."""
    home_directory = tempfile.mkdtemp()
    os.chown(home_directory, uid, gid)
    # Bazel and torch require a user name.
    if all(user.pw_uid != uid for user in pwd.getpwall()):
        with open("/etc/passwd", "a") as passwd_file:
            passwd_file.write(f"manybuild:x:{uid}:{gid}::{home_directory}:/bin/sh\n")
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    return home_directory
