"""The axes of a matrix: their valid values, and their format in variant ids and labels."""

import re
from collections.abc import Mapping

from manybuild.compat.accelerator import Accelerator, AcceleratorKind, normalize_accelerator
from manybuild.compat.python_version import PythonVersion, normalize_python_version
from manybuild.compat.release_database import ReleaseDatabase
from manybuild.config.model import Config
from manybuild.errors import UsageError, format_suggestion

Axes = Mapping[str, str]

BUILT_IN_AXES = ("python", "accel", "torch", "abi", "arch")
ABIS = ("cxx11", "pre-cxx11")
ARCHS = ("x86_64", "aarch64")
_VALUE_ALIASES = {
    "precxx11": "pre-cxx11",
    "pre_cxx11": "pre-cxx11",
    "arm64": "aarch64",
    "amd64": "x86_64",
}
RESERVED_AXIS_HINTS = {
    "cuda": 'Write accel = ["cuda-12.8"].',
    "rocm": 'Write accel = ["rocm-6.3"].',
    **dict.fromkeys(["cpu", "gpu", "hip", "accelerator"], "Use the accel axis."),
    **dict.fromkeys(["os", "platform"], "Builds are for Linux; the arch axis selects the CPU."),
    **dict.fromkeys(
        ["compiler", "gcc", "clang"],
        'Use another axis name, such as cc, and set toolchain.compiler = "{cc}".',
    ),
    "glibc": 'Use another axis name, such as libc, and set toolchain.glibc = "{libc}".',
    **dict.fromkeys(["include", "exclude", "skip"], "Use several [[matrix]] tables, or a rule."),
    **dict.fromkeys(["id", "label", "name", "version"], "Choose another name."),
    **dict.fromkeys(["py", "cpython"], "Did you mean python?"),
    "pytorch": "Did you mean torch?",
}


def validate_axis_name(axis: str, config: Config) -> None:
    if axis in BUILT_IN_AXES:
        return
    location = config.format_setting(f"matrix.{axis}")
    if fix := RESERVED_AXIS_HINTS.get(axis.lower()):
        raise UsageError(f"{axis} is reserved and cannot be an axis", location, fix)
    for built_in_axis in BUILT_IN_AXES:
        if _is_typo_of(axis.lower(), built_in_axis):
            raise UsageError(
                f"the axis name {axis} is too similar to the built-in axis {built_in_axis}",
                location,
                f"Did you mean {built_in_axis}? A custom axis requires a more distinct name.",
            )
    if not re.fullmatch(r"[A-Za-z][\w-]*", axis, re.ASCII):
        raise UsageError(
            f"{axis!r} is not a valid axis name", location, "Use letters, digits, - and _."
        )


def _is_typo_of(name: str, expected: str) -> bool:
    """Return whether `name` is `expected` with one character added, deleted or transposed.

    If `expected` is longer than 4 characters, a substitution also counts.
    """
    name_deletions = {name[:i] + name[i + 1 :] for i in range(len(name))}
    expected_deletions = {expected[:i] + expected[i + 1 :] for i in range(len(expected))}
    if len(expected) <= 4:  # api and abi, or march and arch, are different words.
        return sorted(name) == sorted(expected) or name == expected + "s"
    return (
        expected in name_deletions
        or name in expected_deletions
        or bool(name_deletions & expected_deletions)
    )


def normalize_axis_value(axis: str, value: str) -> str:
    """Return the canonical form of `value`, accepting aliases like `cu128` and `cp312`."""
    if axis not in BUILT_IN_AXES:
        return value
    value = value.lower()
    if axis == "python":
        return normalize_python_version(value)
    if axis == "accel":
        return normalize_accelerator(value)
    return _VALUE_ALIASES.get(value, value)


def validate_axis_value(axis: str, value: str, releases: ReleaseDatabase, location: str) -> None:
    if axis == "python":
        python = PythonVersion.try_parse(value)
        release = releases.python.get(python.release) if python else None
        if not python or not release or (python.is_free_threaded and not release.free_threaded):
            raise UsageError(
                f"unknown Python {value}",
                location,
                f"Choose from: {', '.join(list_python_values(releases))}.",
                'Describe a newer one with an empty [facts.python."3.N"] table.',
            )
    elif axis == "accel":
        _validate_accel(value, releases, location)
    elif axis == "torch":
        if "." not in value or not any(f"{v}.".startswith(f"{value}.") for v in releases.torch):
            raise UsageError(
                f"unknown torch version {value}",
                location,
                f"Choose from: {', '.join(releases.torch)}.",
                'Describe a newer one in [facts.torch."X.Y.Z"], with python, builds and pypi.',
            )
    elif choices := {"abi": ABIS, "arch": ARCHS}.get(axis):
        if value not in choices:
            raise UsageError(f"unknown {axis} {value}", location, format_suggestion(value, choices))
    elif not re.fullmatch(r"[A-Za-z0-9]+([._-][A-Za-z0-9]+)*", value):
        raise UsageError(
            f"the {axis} value {value!r} cannot be part of a file name",
            location,
            "Use letters and digits, joined by . - or _. A rule can map the value to any text.",
        )


def list_python_values(releases: ReleaseDatabase) -> list[str]:
    """Return the valid values of the python axis, with the free-threaded ones last."""
    free_threaded = (
        f"{name}t" for name, release in releases.python.items() if release.free_threaded
    )
    return [*releases.python, *free_threaded]


def _validate_accel(value: str, releases: ReleaseDatabase, location: str) -> None:
    accelerator = Accelerator.try_parse(value)
    if accelerator and not accelerator.is_gpu:
        return
    if not accelerator or len(accelerator.version_info) != 2:
        fix = 'Write "cpu" or a version, as "cuda-12.8" or "rocm-6.3".'
        raise UsageError(f"unknown accelerator {value}", location, fix)
    kind, version = accelerator.kind, accelerator.version
    toolkit_releases = releases.cuda if kind is AcceleratorKind.CUDA else releases.rocm
    if version not in toolkit_releases:
        required_keys = "gpu-archs and max-gcc" if kind is AcceleratorKind.CUDA else "gpu-archs"
        raise UsageError(
            f"unknown {kind.display_name} version {version}",
            location,
            f"Choose from: {', '.join(toolkit_releases)}.",
            f'Describe a newer one in [facts.{kind}."{version}"], with {required_keys}.',
        )


def sort_axes(axes: list[str]) -> list[str]:
    """Return `axes` with the built-in ones in their fixed order, and custom ones before `arch`."""
    custom_axes = [axis for axis in axes if axis not in BUILT_IN_AXES]
    return [axis for axis in (*BUILT_IN_AXES[:-1], *custom_axes, BUILT_IN_AXES[-1]) if axis in axes]


def format_axis_value(axis: str, value: str) -> str:
    """Return `value` as it appears in a variant id. A stored `value` may be invalid."""
    match axis:
        case "python" if python := PythonVersion.try_parse(value):
            return python.abi_tag
        case "accel" if accelerator := Accelerator.try_parse(value):
            return accelerator.tag
        case "accel" | "abi":
            return value.replace("-", "")
        case "torch":
            return "torch" + value
    return value


def format_variant_id(axes: Axes) -> str:
    return "-".join(format_axis_value(axis, value) for axis, value in axes.items()) or "default"


def format_label(axes: Axes, default_values: Axes) -> str:
    """Return the artifact label of `axes`, excluding `default_values`, normalized as in PEP 440."""
    parts = (
        format_axis_value(axis, value)
        for axis, value in axes.items()
        if axis not in ("python", "arch") and default_values.get(axis) != value
    )
    segments = re.split(r"[._-]", ".".join(parts).lower())
    return ".".join(str(int(part)) if part.isdigit() else part for part in segments)


def get_template_variables(axes: Axes) -> dict[str, str]:
    """Return the variables for rules and templates: `axes`, and the values derived from them."""
    variables = {"accel": "cpu", **axes}
    accelerator = Accelerator.parse(variables["accel"])
    if accelerator.is_gpu:
        variables[accelerator.kind.value] = accelerator.version
    return variables
