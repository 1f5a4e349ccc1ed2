"""An installed torch, read without importing it."""

import re
from pathlib import Path

from manybuild.compat.accelerator import Accelerator
from manybuild.errors import create_diagnosed_error
from manybuild.plan.recipe import TorchBuild


class InstalledTorch:
    def __init__(self, site_packages: Path) -> None:
        self.site_packages = site_packages

    def _read_version_field(self, name: str) -> str:
        text = (self.site_packages / "torch/version.py").read_text()
        match = re.search(rf"""^{name}\b[^=\n]*= *['"](.*)['"]""", text, re.MULTILINE)
        return match[1] if match else ""

    @property
    def version(self) -> str:
        return self._read_version_field("__version__")

    @property
    def identity(self) -> str:
        return f"torch {self.version} {self._read_version_field('git_version')}"

    @property
    def accel(self) -> str:
        for kind, name in (("rocm", "rocm"), ("rocm", "hip"), ("cuda", "cuda")):
            if version := self._read_version_field(name):
                return f"{kind}-{'.'.join(version.split('.')[:2])}"
        return "cpu"

    def require_accelerator(self, torch: TorchBuild) -> None:
        """Raise `ManybuildError` unless the installed build supports `torch.accelerator`.

        An index can serve any build under a version, so the version's local label must be verified.
        """
        if not Accelerator.parse(self.accel).includes(torch.accelerator):
            raise create_diagnosed_error(
                "cuda-version-mismatch",
                f"{torch.requirement} is built for {self.accel}, not {torch.accel}",
                f"Set toolchain.torch-index to an index or directory with a {torch.accel} build.",
            )

    def list_cuda_components(self) -> list[Path]:
        """Return the `nvidia-*` wheel directories. In CUDA 13, most wheels share a directory."""
        return sorted(self.site_packages.glob("nvidia/*/"))

    def list_libraries(self) -> dict[str, Path]:
        """Map each shared library installed with torch to its directory within site-packages."""
        directories = [
            *(c / "lib" for c in self.list_cuda_components()),
            self.site_packages / "torch/lib",
        ]
        return {
            library.name: directory.relative_to(self.site_packages)
            for directory in directories
            for library in directory.glob("lib*.so*")
        }
