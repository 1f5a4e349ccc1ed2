"""Select a variant's build backend, and validate that it supports the variant's settings."""

import re
from typing import Literal

from manybuild.errors import UsageError
from manybuild.plan.row import MatrixRow

BackendName = Literal["pep517", "cmake", "bazel", "script"]

DEFINES_UNSUPPORTED_HINT = (
    'For a macro use build.env = { CPPFLAGS = "-DNAME" }; for a build option, build.env.'
)
_BACKENDS_BY_SETTING = {
    "build.config-settings": ("pep517",),
    "build.args": ("pep517", "cmake", "bazel"),
    "build.command": ("script",),
    "build.targets": ("cmake", "bazel"),
    "toolchain.cmake-file": ("pep517", "cmake", "script"),
    **dict.fromkeys(["build.preset", "build.cache-files"], ("cmake",)),
    **dict.fromkeys(["toolchain.bazel", "build.configure", "build.configure-inputs"], ("bazel",)),
    **dict.fromkeys(["build.remote-cache", "build.remote-cache-mode"], ("bazel",)),
}


def select_backend(row: MatrixRow) -> BackendName:
    project, build = row.context.project, row.settings.build
    backend_name = build.backend or (
        "script" if build.command else next(iter(project.build_systems), None)
    )
    if backend_name is None:
        raise UsageError(
            f"no build system found in {project.directory}",
            "Expected pyproject.toml, setup.py, CMakeLists.txt, MODULE.bazel or WORKSPACE.",
            "Pass the directory that contains one of them, or set build.command.",
        )
    if backend_name != "script" and backend_name not in project.build_systems and not build.before:
        fix = f"Set build.backend to one of: {', '.join([*project.build_systems, 'script'])}."
        raise row.make_error("build.backend", f"the project has no files for {backend_name}", fix)
    for key, backends in _BACKENDS_BY_SETTING.items():
        if row.values.get(key) and backend_name not in backends:
            fix = f"It applies to {' and '.join(backends)}. Set it in a rule for those variants."
            raise row.make_error(key, f"{key} is not supported by the {backend_name} backend", fix)
    validators = {
        "pep517": _validate_pep517_settings,
        "bazel": _validate_bazel_settings,
        "script": _validate_script_settings,
    }
    if validate := validators.get(backend_name):
        validate(row)
    has_version = row.settings.package.version or project.version or "python" in row.axes
    if backend_name in ("bazel", "script") and not has_version:
        fix = 'Set package.version = "1.0". A build that produces a wheel requires a python axis.'
        raise row.make_error("package.version", "the project declares no version", fix)
    return backend_name


def _validate_pep517_settings(row: MatrixRow) -> None:
    build, project = row.settings.build, row.context.project
    if build.defines and project.build_tool not in ("cmake", "meson") and not project.has_cmake():
        message = (
            f"build.defines is not supported by {project.backend}, which runs no CMake or meson"
        )
        raise row.make_error("build.defines", message, DEFINES_UNSUPPORTED_HINT)
    if build.args and project.build_tool is None:
        fix = "Use build.config-settings, with the names in that backend's documentation."
        raise row.make_error("build.args", f"build.args is not supported by {project.backend}", fix)
    if row.settings.toolchain.cmake_file and project.build_tool != "cmake":
        fix = "Set toolchain.cmake-file only for variants that CMake builds."
        raise row.make_error("toolchain.cmake-file", "this project is not built with CMake", fix)


def _validate_script_settings(row: MatrixRow) -> None:
    if not row.settings.build.command:
        fix = """For example: command = 'make install PREFIX="$MANYBUILD_PREFIX"'."""
        raise row.make_error("build.command", "the script backend requires build.command", fix)
    if row.settings.build.defines and not row.context.project.has_cmake():
        raise row.make_error(
            "build.defines",
            "build.defines is not supported by a script that runs no CMake",
            DEFINES_UNSUPPORTED_HINT,
        )


def _validate_bazel_settings(row: MatrixRow) -> None:
    build = row.settings.build
    if not build.targets:
        raise row.make_error(
            "build.targets",
            "the bazel backend requires build.targets",
            'List the Bazel labels, as in ["//:lib"].',
        )
    if row.variables["arch"] != row.context.host.arch:
        raise row.make_error(
            "matrix.arch",
            "Bazel variants cannot be cross-built",
            f"Build these variants on an {row.variables['arch']} host.",
        )
    version = row.settings.toolchain.bazel or row.context.project.bazel_version
    if not re.fullmatch(r"(\d+(\.\d+)*)?", version):
        fix = 'conda-forge has releases only. Set toolchain.bazel = "7.6.1".'
        raise row.make_error("toolchain.bazel", f"cannot install Bazel {version}", fix)
