"""Provide an artifact's tests with the shared libraries that it intentionally omits."""

import csv
import os
import re
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from manybuild.binary import elf, manylinux
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.host import gpus
from manybuild.testing.install import TestEnvironment
from manybuild.toolchain import requests
from manybuild.verify import library_families
from manybuild.verify.context import CheckContext
from manybuild.verify.library_resolver import LibraryResolver
from manybuild.workspace.workspace import Workspace


def create_library_resolver(
    context: CheckContext, test_environment: TestEnvironment, workspace: Workspace
) -> LibraryResolver:
    site_packages = (
        test_environment.site_packages if context.artifact.kind == ArtifactKind.WHEEL else None
    )
    return LibraryResolver(site_packages or test_environment.prefix, workspace.torch)


def get_library_stem(name: str) -> str:
    """Return "libcublas" for "libcublas.so.13"."""
    return name.partition(".so")[0]


def _list_driver_directories() -> list[Path]:
    """Return the directories where GKE, Apptainer and CUDA's compat packages install the driver."""
    entries = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [path for path in map(Path, entries) if path.is_absolute() and path.name != "stubs"]


def _find_driver_libraries() -> dict[str, Path]:
    """Return all driver libraries, since libcuda dlopens others, such as the PTX compiler."""
    directories = reversed(_list_driver_directories()) if gpus.get_nvidia_driver() else ()
    return {
        p.name: p
        for d in directories
        for glob in library_families.DRIVER_GLOBS
        for p in d.glob(glob)
    }


class ExternalLibraries:
    """The host libraries that are added to a test's LD_LIBRARY_PATH.

    A library that users install separately is provided. A library from a requirement never is.
    """

    def __init__(
        self, context: CheckContext, test_environment: TestEnvironment, workspace: Workspace
    ) -> None:
        self._context, self._workspace = context, workspace
        self._test_environment = test_environment
        self.library_resolver = create_library_resolver(context, test_environment, workspace)
        self.requirement_sonames: set[str] = set()  # No RPATH resolves these.
        # Libraries that should be provided, but are absent from the host.
        self.unavailable_sonames: set[str] = set()
        provided_libraries = _find_driver_libraries() if workspace.recipe.cuda else {}
        provided_libraries |= self._select_provided_libraries()
        self.directories: list[Path] = []  # For LD_LIBRARY_PATH.
        # The paths that those directories refer to.
        self.required_paths = list(provided_libraries.values())
        if provided_libraries:
            directory = test_environment.cwd.with_name("lent-libraries")
            directory.mkdir()
            for name, path in provided_libraries.items():
                (directory / name).symlink_to(path)
            self.directories.append(directory)
        # Without Python, `import torch` cannot preload torch's libraries.
        if workspace.torch and not test_environment.python:
            torch_paths = self.library_resolver.torch_libraries.values()
            self.directories += dict.fromkeys(path.parent for path in torch_paths)
            self.required_paths += self.directories

    @cached_property
    def requirement_libraries(self) -> dict[str, Path]:
        """The shared libraries of the artifact's requirements, by file name."""
        if self._context.artifact.kind == ArtifactKind.CONDA:
            return {path.name: path for path in self._test_environment.prefix.glob("lib/*.so*")}
        site_packages = self._test_environment.site_packages
        if self._context.artifact.kind != ArtifactKind.WHEEL or not site_packages:
            return {}
        project_names = self._resolve_requirement_names()
        paths = (
            site_packages / row[0]
            for record in site_packages.glob("*.dist-info/RECORD")
            if canonicalize_name(record.parent.name.partition("-")[0]) in project_names
            for row in csv.reader(record.read_text("utf-8").splitlines())
            if row and ".so" in row[0]
        )
        return {path.name: path for path in paths}

    def _resolve_requirement_names(self) -> set[str]:
        """Return the wheel's direct and indirect requirements, without `test.requires`."""
        request = requests.get_python_request(
            self._test_environment.recipe, self._test_environment.requirements
        )
        pins = self._workspace.environments.solve_python_pins(request)
        return {canonicalize_name(re.split(r"[^\w.-]", pin)[0]) for pin in pins}

    def _select_provided_libraries(self) -> dict[str, Path]:
        context, provided_libraries = self._context, {}
        excluded_names = sorted(
            {
                name
                for binary in context.native_binaries
                for name in binary.needed
                if library_families.is_library_in_family(
                    name, context.expectations.excluded_libraries
                )
                # A sanitizer runtime is preloaded.
                and not library_families.is_library_in_family(
                    name, library_families.SANITIZER_GLOBS
                )
                and not self.library_resolver.find_library(
                    name, context.list_rpath_directories(binary)
                )
            }
        )
        queue = list(excluded_names)
        for name in queue:
            if name in context.artifact.file_names or manylinux.is_system_library(name):
                continue
            is_driver = library_families.is_library_in_family(name, library_families.DRIVER_GLOBS)
            if not is_driver and self._is_from_requirement(name):
                if name in excluded_names:
                    self.requirement_sonames.add(name)
            elif path := self._find_library(name):
                provided_libraries[name] = path
                # Installing a library also installs its dependencies.
                if dynamic := elf.read_dynamic_section(path):
                    queue += [
                        dependency for dependency in dynamic.needed if dependency not in queue
                    ]
            elif name in excluded_names:
                self.unavailable_sonames.add(name)
        return provided_libraries

    def _is_from_requirement(self, name: str) -> bool:
        """Return whether a requirement provides the library `name`, in any version.

        A version mismatch is a defect of the artifact.
        """
        return get_library_stem(name) in map(get_library_stem, self.requirement_libraries)

    def _find_library(self, name: str) -> Path | None:
        arch, python = self._workspace.recipe.arch, self._test_environment.python
        system_directories = [
            Path("/usr/lib64"),
            Path(f"/usr/lib/{arch}-linux-gnu"),
            Path("/usr/lib"),
        ]
        directories = self._workspace.toolchain.list_library_directories()
        if python and name.startswith("libpython"):
            directories = [python.resolve().parents[1] / "lib"]
        candidates = [directory / name for directory in directories]
        if library_families.is_library_in_family(name, library_families.DRIVER_GLOBS):
            candidates = [
                d / name
                for d in (*_list_driver_directories(), *system_directories)
                if gpus.get_nvidia_driver()
            ]
            candidates += [d / f"stubs/{get_library_stem(name)}.so" for d in directories]
        return next(
            filter(Path.is_file, [*candidates, *(d / name for d in system_directories)]), None
        )
