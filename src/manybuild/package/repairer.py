"""The platform-specific interface that makes an artifact's binaries self-contained."""

from pathlib import Path
from typing import Protocol

from manybuild.package.linux_repairer import LinuxRepairer
from manybuild.package.provenance import BundledFile
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.workspace.workspace import Workspace


class BinaryRepairer(Protocol):
    """Bundles the libraries that binaries depend on, and makes the references relocatable."""

    def repair_wheel(
        self, wheel: UnpackedWheel, workspace: Workspace
    ) -> tuple[UnpackedWheel, list[BundledFile]]:
        """Repair the binaries in `wheel`. Return the retagged wheel and the bundled files.

        The returned wheel may be in another directory.
        """

    def repair_prefix(self, prefix: Path, workspace: Workspace) -> tuple[str, list[BundledFile]]:
        """Repair the install prefix `prefix`. Return its platform tag and the bundled files."""


_REPAIRERS: dict[str, BinaryRepairer] = {"linux": LinuxRepairer()}


def get_repairer(workspace: Workspace) -> BinaryRepairer:
    """Return the repairer for the target platform of `workspace`."""
    return _REPAIRERS[workspace.recipe.platform.name]
