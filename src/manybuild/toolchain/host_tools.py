"""The host's general-purpose executables, excluding compilers, Python and GPU toolkits."""

import os
import re
import shutil
from pathlib import Path

from manybuild.toolchain.environments import EnvironmentManager

_BIN_DIRECTORIES = ("/usr/bin", "/bin")
_EXCLUDED_EXECUTABLE = re.compile(
    r"(.*-linux-gnu-.*|cc|c\+\+|c89.*|c99.*|cpp|gcc.*|g\+\+|gfortran|f77|f95|clang.*|llvm.*"
    r"|python.*|pip\d*|s?ccache|bazel(isk)?|nvcc|nvidia-smi|ptxas|hip.*|roc[mt-].*|amdclang.*)([-.][\d.]+)?"
)


# Linkers, and scripts such as xml2-config that print the flags for the host's libraries.
_SYSTEM_TOOLCHAIN_ONLY = re.compile(r"(ld\..*|gold|lld|mold|dwp|(?!pkg-).+[-_]config)(-\d+)?")


def get_host_tools_directory(
    environments: EnvironmentManager, *, for_system_toolchain: bool
) -> Path:
    """Return a directory of symlinks to host executables, for the end of a build's PATH.

    A project that finds nvcc builds CUDA code, so the host's nvcc must not be on a CPU variant's
    PATH.
    """
    executables = {
        name: f"{directory}/{name}"
        for directory in reversed(_BIN_DIRECTORIES)
        for name in os.listdir(directory)
        if not _EXCLUDED_EXECUTABLE.fullmatch(name)
        and (for_system_toolchain or not _SYSTEM_TOOLCHAIN_ONLY.fullmatch(name))
    }
    if git := shutil.which("git"):
        executables["git"] = git

    def create_symlinks(directory: Path) -> None:
        for name, target in executables.items():
            (directory / name).symlink_to(target)

    return environments.get_or_create("host", ascii(sorted(executables.items())), create_symlinks)
