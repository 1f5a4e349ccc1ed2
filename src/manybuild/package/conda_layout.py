"""Install a wheel's files into the layout of a conda prefix.

pypa/installer is not used, because it copies each file from a stream and does not support
symlinks, which would turn the aliases of a shared library into separately loaded copies.
"""

import configparser
from pathlib import Path

from manybuild.backends.install_prefix import move_file
from manybuild.errors import create_diagnosed_error
from manybuild.package import relocate, rpath
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.toolchain.installed import Toolchain

# Installers replace this placeholder with the real prefix.
PREFIX_PLACEHOLDER = "/opt/anaconda1anaconda2anaconda3"

_SCRIPT_TEMPLATE = """\
#!{prefix}/bin/python
import sys

from {module} import {head}

if __name__ == "__main__":
    sys.exit({function}())
"""


def read_entry_points(wheel: UnpackedWheel) -> dict[str, str]:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    parser.read(wheel.dist_info / "entry_points.txt", encoding="utf-8")
    return {
        name: target.partition("[")[0].replace(" ", "")
        for section in ("console_scripts", "gui_scripts")
        if parser.has_section(section)
        for name, target in parser.items(section)
    }


def install_wheel(wheel: UnpackedWheel, prefix: Path, site_packages: Path) -> None:
    """Move the files of `wheel` into `prefix`.

    RECORD is deleted: conda tracks the files, and pip must not manage them.
    """
    wheel.save_metadata()
    (wheel.dist_info / "RECORD").unlink(missing_ok=True)
    (wheel.dist_info / "INSTALLER").write_text("conda\n")
    data_directory = wheel.data_directory
    schemes = {
        "scripts": prefix / "bin",
        "headers": prefix / "include" / wheel.name,
        "data": prefix,
    }
    # Symlinks first: they are relative, and are read before their targets move.
    for path in sorted(relocate.list_files(wheel.directory), key=Path.is_symlink, reverse=True):
        target = site_packages / path.relative_to(wheel.directory)
        if path.is_relative_to(data_directory):
            scheme, *relative_parts = path.relative_to(data_directory).parts
            target = schemes.get(scheme, site_packages).joinpath(*relative_parts)
            if scheme == "scripts":
                if (content := path.read_bytes()).startswith(b"#!python"):
                    path.write_bytes(f"#!{PREFIX_PLACEHOLDER}/bin/".encode() + content[2:])
                path.chmod(0o755)
        move_file(path, target)


def add_rpaths_for_pythons(
    prefix: Path, site_packages: Path, wheel: UnpackedWheel, toolchain: Toolchain
) -> None:
    """Repeat each RPATH entry with `site_packages` for every Python that `wheel` supports."""
    build_directory = f"/{site_packages.parent.name}/site-packages"
    directories = [f"/python{python}/site-packages" for python in wheel.list_python_versions()]
    for path, dynamic in rpath.find_binaries(prefix).items():
        if any(build_directory in entry for entry in dynamic.rpaths):
            entries = (
                entry.replace(build_directory, directory)
                for entry in dynamic.rpaths
                for directory in directories
            )
            rpath.set_rpath(path, dynamic, list(dict.fromkeys(entries)), toolchain)


def write_entry_point_scripts(entry_points: dict[str, str], prefix: Path) -> None:
    for name, target in entry_points.items():
        module, _, function = target.partition(":")
        script = prefix / "bin" / name
        if script.exists():
            raise create_diagnosed_error(
                "file-collision",
                f"the entry point {name} and a file of the wheel are both installed as bin/{name}",
                "Rename or remove the entry point or the file.",
            )
        script.parent.mkdir(exist_ok=True)
        imported_name = function.partition(".")[0]
        script.write_text(
            _SCRIPT_TEMPLATE.format(
                prefix=PREFIX_PLACEHOLDER, module=module, head=imported_name, function=function
            )
        )
        script.chmod(0o755)
