"""Generate CMake package files for a project that installs none."""

import re
from pathlib import Path

from packaging.version import Version

from manybuild.plan.recipe import Recipe

_VERSION_FILE = """\
set(PACKAGE_VERSION "{version}")
if(NOT PACKAGE_FIND_VERSION OR (PACKAGE_FIND_VERSION_MAJOR EQUAL {major}
    AND PACKAGE_FIND_VERSION VERSION_LESS_EQUAL PACKAGE_VERSION))
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
"""


def add_cmake_package_if_missing(prefix: Path, name: str, version: str, recipe: Recipe) -> None:
    """Write CMake package files into `prefix`, unless the project installed its own.

    `find_package(NAME)` then defines `NAME::NAME`, which links all of the libraries.
    """
    if any(re.search(r"(Config|-config)$", path.stem) for path in prefix.rglob("*.cmake")):
        return
    static_libraries = {path.stem: path for path in prefix.glob("lib*/lib*.a")}
    versioned_libraries = {
        path.name.partition(".so")[0]: path for path in prefix.glob("lib*/lib*.so*")
    }
    shared_libraries = {path.stem: path for path in prefix.glob("lib*/lib*.so")}
    libraries = sorted(
        path.relative_to(prefix)
        for path in (static_libraries | versioned_libraries | shared_libraries).values()
    )
    properties = {
        "LINK_LIBRARIES": ";".join(f"${{_prefix}}/{path}" for path in libraries),
        "INCLUDE_DIRECTORIES": "${_prefix}/include" if (prefix / "include").is_dir() else "",
        "COMPILE_DEFINITIONS": "_GLIBCXX_USE_CXX11_ABI=0" if recipe.abi == "pre-cxx11" else "",
    }
    lines = [
        'get_filename_component(_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)',
        f"if(NOT TARGET {name}::{name})",
        f"  add_library({name}::{name} INTERFACE IMPORTED)",
        *(
            f'  set_property(TARGET {name}::{name} PROPERTY INTERFACE_{key} "{value}")'
            for key, value in properties.items()
            if value
        ),
        "endif()",
        "unset(_prefix)",
    ]
    package_directory, stem = prefix / "lib/cmake" / name, f"{name.lower()}-config"
    package_directory.mkdir(parents=True, exist_ok=True)
    (package_directory / f"{stem}.cmake").write_text("\n".join(lines) + "\n")
    parsed_version = Version(version)
    text = _VERSION_FILE.format(version=parsed_version.base_version, major=parsed_version.major)
    (package_directory / f"{stem}-version.cmake").write_text(text)
