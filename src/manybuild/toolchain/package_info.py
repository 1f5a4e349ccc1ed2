"""Keep the metadata of conda packages in their prefix, so that it outlives the download cache."""

import shutil
from pathlib import Path

PACKAGED_PARTS = ("compiler", "libraries")  # The prefixes whose libraries an artifact can bundle.
_INFO_ENTRIES = ("index.json", "run_exports.json", "licenses")


def get_info_directory(prefix: Path, distribution: str) -> Path:
    """`distribution` is NAME-VERSION-BUILD."""
    return prefix / ".package-info" / distribution


def copy_package_info(extracted_package: Path, prefix: Path) -> None:
    """Copy the parts of the package's `info` directory that packaging reads."""
    info_directory = get_info_directory(prefix, extracted_package.name)
    info_directory.mkdir(parents=True, exist_ok=True)
    for name in _INFO_ENTRIES:
        source = extracted_package / "info" / name
        if source.is_dir():
            shutil.copytree(source, info_directory / name, ignore_dangling_symlinks=True)
        elif source.is_file():
            shutil.copyfile(source, info_directory / name)
