"""Reject settings that a project's build would ignore or fail on."""

import re

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from manybuild.plan.row import MatrixRow
from manybuild.util.redaction import strip_url_credentials

# These environment variables would select a toolchain that differs from the variant's label.
_MANAGED_VARIABLES = {
    **dict.fromkeys(["CC", "CXX", "CUDAHOSTCXX"], "toolchain.compiler"),
    **dict.fromkeys(["CUDA_HOME", "CUDA_PATH", "CUDACXX"], "the accel axis"),
    **dict.fromkeys(["TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "PYTORCH_ROCM_ARCH"], "build.gpu-archs"),
    "CMAKE_TOOLCHAIN_FILE": "toolchain.cmake-file",
}
_CREDENTIAL_NAME = re.compile(
    r"(.*_)?(TOKEN|SECRET|PASSW(OR)?D|(API|ACCESS|SECRET|PRIVATE)_?KEY)", re.I
)


def validate_settings(row: MatrixRow) -> None:
    _validate_values(row)
    _validate_env_variables(row)
    _validate_requirements(row)
    if row.settings.toolchain.cmake_file:
        _validate_toolchain_file(row)
    if "torch" not in row.axes and not any("torch" in m for m in row.context.config.matrices):
        for key in ("toolchain.torch-cuda", "toolchain.torch-index", "package.torch-requires"):
            if row.values.get(key) and not row.context.host.torch:
                raise row.make_error(
                    key, f"{key} requires a torch axis", 'Add torch = ["2.9"] to [matrix].'
                )


def _validate_values(row: MatrixRow) -> None:
    build, package = row.settings.build, row.settings.package
    try:
        Version(package.version or "1")
    except InvalidVersion:
        message = f"{package.version!r} is not a valid PEP 440 version"
        raise row.make_error(
            "package.version", message, 'Write it like "1.2.0" or "2.0rc1".'
        ) from None
    for glob in package.contents:
        if (
            not glob
            or glob.startswith("/")
            or ".." in glob.split("/")
            or re.search(r"[^/]\*\*|\*\*[^/]", glob)
        ):
            fix = "Write a relative path without .., with ** only as a whole path component."
            raise row.make_error("package.contents", f"{glob!r} is not a valid glob", fix)
    if not re.fullmatch(r"(?!native)[\w.+-]*", build.cpu):
        fix = 'Specify the oldest supported CPU, such as "x86-64-v3" or "armv8.2-a".'
        raise row.make_error("build.cpu", f"{build.cpu!r} is not a CPU baseline", fix)


def _validate_toolchain_file(row: MatrixRow) -> None:
    conflicting_keys = ("toolchain.compiler", "toolchain.glibc", "build.sanitizer", "build.cpu")
    for key in conflicting_keys:
        if row.values.get(key) not in (None, "", "none"):
            fix = "Set it in a rule for the other variants, or in the toolchain file."
            raise row.make_error(key, f"{key} conflicts with toolchain.cmake-file", fix)


def _validate_env_variables(row: MatrixRow) -> None:
    build = row.settings.build
    for key, names in {
        "env": build.env,
        "pass-env": build.pass_env,
        "secrets": build.secrets,
    }.items():
        for name in names:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                fix = "Write the full name, with letters, digits and _."
                raise row.make_error(
                    f"build.{key}", f"{name!r} is not a valid environment variable name", fix
                )
            if alternative := _MANAGED_VARIABLES.get(name):
                raise row.make_error(
                    f"build.{key}", f"manybuild sets {name} itself", f"Use {alternative} instead."
                )
    for name in (name for name in build.pass_env if name not in build.secrets):
        value = row.context.host.environ.get(name, "")
        if value != strip_url_credentials(value) or (value and _CREDENTIAL_NAME.fullmatch(name)):
            message = f"${name} contains a credential, which would be written to logs"
            raise row.make_error("build.pass-env", message, f"Move {name} to build.secrets.")


def _validate_requirements(row: MatrixRow) -> None:
    settings = row.settings
    torch_specifier = settings.package.torch_requires
    torch_requirement = f"torch{torch_specifier.removeprefix('torch')}"
    requirements = {
        "build.requires": settings.build.requires,
        "package.requires": settings.package.requires,
        "test.requires": settings.test.requires,
        "package.torch-requires": [torch_requirement] if torch_specifier else [],
    }
    for key, lines in requirements.items():
        for line in lines:
            try:
                Requirement(line)
            except InvalidRequirement:
                fix = 'Use PEP 508 syntax, such as "numpy>=2".'
                raise row.make_error(key, f"{line!r} is not a Python requirement", fix) from None
