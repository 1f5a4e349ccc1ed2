"""The interface between the pipeline and the operating system that a variant targets.

Repairing binaries requires a workspace, which is in a higher layer, so it has a separate protocol:
`package.repairer.BinaryRepairer`.
"""

from pathlib import Path
from typing import Protocol


class TargetPlatform(Protocol):
    """An operating system, C library and CPU architecture. `Recipe.platform` selects one."""

    @property
    def name(self) -> str:
        """The operating system's name, as in a conda package's `platform` field."""

    @property
    def min_os_version(self) -> str | None:
        """The minimum OS version of artifacts, or None if the host's toolchain determines it."""

    @property
    def conda_subdir(self) -> str:
        """The subdirectory of a conda channel that contains the platform's packages."""

    @property
    def target_triple(self) -> str:
        """The target triple of the managed compiler."""

    def list_compiler_specs(self, compiler: str) -> list[str]:
        """Return the conda match specs that install `compiler`, such as `gcc-14`, and a sysroot."""

    @property
    def native_tag(self) -> str:
        """The platform tag of a wheel that is not repaired, or not portable."""

    @property
    def portable_tag(self) -> str | None:
        """The platform tag of a repaired wheel, or None if `min_os_version` is None."""

    @property
    def marker_environment(self) -> dict[str, str]:
        """The values of the platform's environment markers (PEP 508)."""

    def is_binary(self, path: Path) -> bool:
        """Return whether the file `path` is a valid binary in the platform's format."""

    @property
    def library_path_variable(self) -> str:
        """The environment variable that adds directories to the shared library search path."""

    def get_scripts_directory(self, prefix: Path) -> Path:
        """Return the directory of the executables in the environment `prefix`."""

    def get_python_path(self, prefix: Path) -> Path:
        """Return the path of the interpreter in the environment `prefix`. It may not exist."""

    def get_shell_command(self, script: str) -> list[str]:
        """Return the command that runs the test command `script`, and stops at its first error."""
