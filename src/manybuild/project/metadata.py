"""A project's declared metadata, read without executing any of its code."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, Literal
lazy import configparser

import msgspec
from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from manybuild.config.load import read_toml
from manybuild.errors import UsageError
from manybuild.util.run_cache import cache_per_run

_BUILD_TOOL_BY_BACKEND: dict[str, Literal["cmake", "meson", "setuptools"]] = {
    "scikit_build_core.build": "cmake",
    "mesonpy": "meson",
    "setuptools.build_meta": "setuptools",
    "scikit_build_core.setuptools.build_meta": "setuptools",
}
_SHARED_WHEEL_PATTERN = re.compile(
    r"py[-_]api|limited[-_]api|abi3|def get_tag|py3-none", re.IGNORECASE
)


class _BuildSystem(Struct, rename="kebab"):
    """The `[build-system]` table, with the defaults of PEP 517 and PEP 518."""

    requires: tuple[str, ...] = ("setuptools>=40.8.0",)
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: tuple[str, ...] = ()


class _ProjectTable(Struct, rename="kebab"):
    name: str | None = None
    version: str | None = None
    requires_python: str | None = None


class _PyProject(Struct, rename="kebab"):
    build_system: _BuildSystem = msgspec.field(default_factory=_BuildSystem)
    project: _ProjectTable = msgspec.field(default_factory=_ProjectTable)


class ProjectMetadata(Struct, frozen=True, kw_only=True):
    directory: Path = msgspec.field(name="folder")
    # In order of preference.
    build_systems: tuple[Literal["pep517", "cmake", "bazel"], ...] = msgspec.field(
        name="systems", default=("pep517",)
    )
    bazel_version: str = ""
    name: str | None = None
    version: str | None = None  # Only a static version, not a dynamic one.
    requires_python: str = ""
    backend: str = "setuptools.build_meta"
    backend_path: tuple[str, ...] = ()
    build_requires: tuple[str, ...] = ()
    uses_torch: bool = False  # At build time.
    # The oldest Python whose wheel is probably compatible with later versions. It only affects
    # scheduling: the built wheel's tags determine reuse.
    shared_wheel_min_python: str | None = msgspec.field(name="shared_wheel_from", default=None)

    @property
    def build_tool(self) -> Literal["cmake", "meson", "setuptools"] | None:
        """The build tool that the PEP 517 backend runs, or None for an unknown backend."""
        return _BUILD_TOOL_BY_BACKEND.get(self.backend.partition(":")[0])

    def supports_python(self, minor_version: str) -> bool:
        return _supports_python(self.requires_python, minor_version)

    def has_cmake(self) -> bool:
        return _has_cmake(self.directory)


@cache
def _supports_python(requires_python: str, minor_version: str) -> bool:
    specifiers = SpecifierSet(requires_python)
    return any(specifiers.contains(f"{minor_version}.{patch}") for patch in range(30))


@cache_per_run
def _has_cmake(directory: Path) -> bool:
    # setup.py may be in a subdirectory or in a parent directory of the CMake project that it
    # builds.
    return (directory.parent / "CMakeLists.txt").exists() or any(
        "CMakeLists.txt" in files for _, _, files in os.walk(directory)
    )


def read_metadata(directory: Path) -> ProjectMetadata:
    path = directory / "pyproject.toml"
    document: dict[str, Any] = read_toml(path) if path.exists() else {}
    texts = {
        name: (directory / name).read_text(encoding="utf-8-sig", errors="replace")
        for name in (
            "pyproject.toml",
            "setup.cfg",
            "setup.py",
            "PKG-INFO",
            "MODULE.bazel",
            ".bazelversion",
        )
        if (directory / name).is_file()
    }
    try:
        pyproject = msgspec.convert(document, _PyProject)
        requires_python = pyproject.project.requires_python or _find_requires_python(texts)
        SpecifierSet(requires_python)
        for line in pyproject.build_system.requires:
            Requirement(line)
    except (
        msgspec.ValidationError,
        InvalidSpecifier,
        InvalidRequirement,
        configparser.Error,
    ) as error:
        raise UsageError(
            f"the project's metadata in {directory} is not valid", str(error)
        ) from None
    module = re.search(r"^module\(([^)]*)\)", texts.get("MODULE.bazel", ""), re.MULTILINE)
    bazel_module_fields = dict(
        re.findall(r'\b(name|version)\s*=\s*"([^"]*)"', module[1] if module else "")
    )
    build_systems = _detect_build_systems(directory, document)
    is_python_project = "pep517" in build_systems
    lines = (line.partition("#")[0].strip() for line in texts.get(".bazelversion", "").splitlines())
    return ProjectMetadata(
        directory=directory,
        build_systems=build_systems,
        bazel_version=re.sub(r"\.[x*]$|^latest$", "", next(filter(None, lines), "")),
        name=pyproject.project.name if is_python_project else bazel_module_fields.get("name"),
        version=pyproject.project.version
        if is_python_project
        else bazel_module_fields.get("version"),
        requires_python=requires_python,
        backend=pyproject.build_system.build_backend,
        backend_path=pyproject.build_system.backend_path,
        build_requires=pyproject.build_system.requires,
        uses_torch=any(
            Requirement(r).name.lower() == "torch" for r in pyproject.build_system.requires
        )
        or bool(re.search(r"^\s*(import|from) torch\b", texts.get("setup.py", ""), re.MULTILINE)),
        shared_wheel_min_python=_get_shared_wheel_min_python(texts),
    )


def _detect_build_systems(
    directory: Path, document: dict[str, Any]
) -> tuple[Literal["pep517", "cmake", "bazel"], ...]:
    def has_any_file(*names: str) -> bool:
        return any((directory / name).is_file() for name in names)

    build_systems: list[Literal["pep517", "cmake", "bazel"]] = []
    if has_any_file("CMakeLists.txt"):
        build_systems.append("cmake")
    if has_any_file("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel"):
        build_systems.append("bazel")
    # A C++ project may have a pyproject.toml only to configure its linters.
    is_python_package = has_any_file("setup.py") or bool(
        {"project", "build-system"} & document.keys()
    )
    if is_python_package or (
        has_any_file("pyproject.toml")
        and not build_systems
        and not has_any_file("Makefile", "configure")
    ):
        build_systems.insert(0, "pep517")
    return tuple(build_systems)


def _get_shared_wheel_min_python(texts: dict[str, str]) -> str | None:
    text = "\n".join(text for name, text in texts.items() if name != "PKG-INFO")
    if not _SHARED_WHEEL_PATTERN.search(text):
        return None
    match = re.search(r"[-_]api\W+cp3(\d+)", text)
    return f"3.{match[1] if match else 0}"


def _find_requires_python(texts: dict[str, str]) -> str:
    if match := re.search(r"^Requires-Python: *(.+)", texts.get("PKG-INFO", ""), re.MULTILINE):
        return match[1].strip()
    literal_pattern = r"""\bpython_requires\s*=\s*(["'])([<>=!~\d.,* ]+)\1\s*[,)]"""
    if match := re.search(literal_pattern, texts.get("setup.py", "")):
        return match[2]
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(texts.get("setup.cfg", ""))
    return parser.get("options", "python_requires", fallback="")
