"""Make a wheel load CUDA's libraries from NVIDIA's wheels, instead of bundling them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from manybuild.binary import elf
from manybuild.binary.binary_info import get_linked_cuda_majors
from manybuild.compat.nvidia_wheels import Component, load_components
from manybuild.package import markers, rpath
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.plan.recipe import Recipe
from manybuild.toolchain import interpreter, system
from manybuild.workspace.workspace import Workspace


def list_unbundled_globs(recipe: Recipe) -> list[str]:
    """Return the soname globs that `add_nvidia_dependencies` handles, which must not be bundled."""
    return [glob for c in _select_components(recipe) for glob in c.list_soname_globs()]


def add_nvidia_dependencies(
    wheel: UnpackedWheel, workspace: Workspace, link_directories: list[str]
) -> None:
    """Add a requirement and an RPATH for each NVIDIA library that `wheel` links but omits.

    For a library in `package.exclude`, add only the RPATH. `link_directories` are the absolute
    RPATHs that the build wrote.
    """
    recipe = workspace.recipe
    if not (components := _select_components(recipe)):
        return
    cuda_major, binaries = _get_cuda_major(recipe), rpath.find_binaries(wheel.directory)
    provided_sonames = {path.name for path in binaries}
    provided_sonames.update(workspace.torch.list_libraries() if workspace.torch else ())
    needed_sonames = {
        soname for dynamic in binaries.values() for soname in dynamic.needed
    } - provided_sonames
    # An optional binary may target another CUDA major version.
    needed_sonames -= {
        soname
        for soname, major in get_linked_cuda_majors(needed_sonames).items()
        if major != cuda_major
    }
    component_by_soname = {
        soname: c for soname in sorted(needed_sonames) for c in components if c.has_library(soname)
    }

    def list_directories(path: Path, dynamic: elf.DynamicSection) -> list[Path]:
        return [
            wheel.get_site_packages_directory(path) / directory
            for soname in dynamic.needed
            if soname in component_by_soname
            for directory in component_by_soname[soname].cuda[cuda_major].directories
        ]

    dependent_binaries = {
        path: d
        for path, d in binaries.items()
        if not component_by_soname.keys().isdisjoint(d.needed)
    }
    rpath.make_rpaths_relative(
        wheel.directory, dependent_binaries, workspace.toolchain, list_directories
    )
    for soname, component in component_by_soname.items():
        project = component.cuda[cuda_major].project
        is_excluded = any(fnmatchcase(soname, glob) for glob in recipe.package.exclude)
        if not is_excluded and not _is_required(project, wheel, recipe):
            version = _find_linked_version(soname, project, workspace, link_directories)
            requirement = project + format_specifier(version, component.precision)
            wheel.add_requirement(requirement)
            workspace.log.write_line(f"manybuild: the wheel requires {requirement}, for {soname}")


def format_specifier(version: tuple[int, ...], precision: int) -> str:
    """Return a specifier for the releases that have the API and the soname of `version`."""
    if not any(version):  # The soname of cuFile 1.x ends with 0.
        return ""
    lower_bound = ".".join(map(str, version[:precision]))
    upper_bound = str(version[0] + 1) if version[0] else f"0.{version[1] + 1}"
    return f">={lower_bound},<{upper_bound}"


def _get_cuda_major(recipe: Recipe) -> str:
    return (recipe.cuda or "").partition(".")[0]


def _select_components(recipe: Recipe) -> list[Component]:
    """Return the components that have a wheel for `recipe` and are not bundled.

    A `package.bundle` match applies to all libraries of a component.
    """
    if not recipe.cuda or recipe.uses_toolchain_file:
        return []
    bundled_globs = [glob.partition(".so")[0] for glob in recipe.package.bundle]
    return [
        component
        for component in load_components()
        if _get_cuda_major(recipe) in component.cuda
        and not any(
            fnmatchcase(library, glob) or fnmatchcase(glob, library)
            for library in component.libraries
            for glob in bundled_globs
        )
    ]


def _is_required(project: str, wheel: UnpackedWheel, recipe: Recipe) -> bool:
    return any(
        canonicalize_name(requirement.name) == project
        and markers.is_requirement_active(requirement, recipe)
        for requirement in map(Requirement, wheel.get_headers("Requires-Dist"))
    )


def _find_linked_version(
    soname: str, project: str, workspace: Workspace, link_directories: Iterable[str]
) -> tuple[int, ...]:
    """Return the version in the symlink target of `soname`, or else of a build requirement."""
    toolchain = workspace.toolchain
    directories: list[str | Path] = [*link_directories, *toolchain.list_library_directories()]
    if toolchain.compiler and not toolchain.sysroot:
        directories += system.list_search_directories(toolchain.compiler.cxx)
    names = [Path(directory, soname).resolve().name for directory in directories]
    versions = [name.partition(".so.")[2] for name in names if name != soname]
    if workspace.venv:
        site_packages = interpreter.find_site_packages(workspace.venv)
        metadata = site_packages.glob(f"{project.replace('-', '_')}-*.dist-info")
        versions += [directory.stem.partition("-")[2] for directory in metadata]
    version = next(filter(None, versions), soname.partition(".so.")[2])
    return tuple(map(int, re.findall(r"\d+", version)))
