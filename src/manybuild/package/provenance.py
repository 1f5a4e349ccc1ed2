"""Find the conda package that installed a library."""

import json
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from manybuild.toolchain.package_info import get_info_directory
from manybuild.util.run_cache import cache_per_run


class CondaPackage(Struct, frozen=True):
    """A record from a prefix's conda-meta directory."""

    name: str
    version: str
    build: str
    subdir: str = ""
    files: list[str] = []
    extracted_package_dir: str | None = None
    prefix: str = ""  # Not stored in the conda-meta record.

    def get_info_path(self, name: str) -> Path:
        distribution = f"{self.name}-{self.version}-{self.build}"
        directory = get_info_directory(Path(self.prefix), distribution)
        # Fall back to conda's package cache for an environment that manybuild did not install.
        if not directory.exists() and self.extracted_package_dir:
            directory = Path(self.extracted_package_dir, "info")
        return directory / name

    def read_info(self, name: str) -> dict[str, object]:
        path = self.get_info_path(name)
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def get_license(self) -> str:
        """Return the package's license, usually an SPDX expression, or an empty string."""
        return str(self.read_info("index.json").get("license") or "")


class BundledFile(Struct, frozen=True):
    """A library from outside the project that an artifact contains."""

    file: Path  # Relative to the artifact's root.
    source: Path | None  # The original, with symlinks resolved.


class BundledLibrary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The SBOM data for one bundled library, as stored in manifests."""

    name: str
    package: str = ""  # The conda package's name and version.
    license: str = msgspec.field(name="licence", default="")
    has_license_text: bool = msgspec.field(name="has_licence_text", default=True)


@cache_per_run
def list_prefix_packages(prefix: Path) -> list[CondaPackage]:
    records = sorted(prefix.glob("conda-meta/*.json"))
    return [
        structs.replace(
            msgspec.json.decode(path.read_bytes(), type=CondaPackage), prefix=str(prefix)
        )
        for path in records
    ]


def find_package(path: Path) -> CondaPackage | None:
    """Return the package that installed the file to which `path` resolves."""
    path = path.resolve()
    prefix = next((parent for parent in path.parents if (parent / "conda-meta").is_dir()), None)
    if not prefix:
        return None
    name = str(path.relative_to(prefix))
    return next(
        (package for package in list_prefix_packages(prefix) if name in package.files), None
    )


def find_owning_package(library: str, search_directories: Iterable[Path]) -> CondaPackage | None:
    """Return the package of `library` in the first of `search_directories` that contains it."""
    path = next(
        (path for directory in search_directories if (path := directory / library).exists()), None
    )
    return find_package(path) if path else None
