"""Select the torch build that a variant compiles against."""

import os
from typing import Literal

from manybuild.compat.accelerator import Accelerator
from manybuild.compat.release_database import ReleaseDatabase, parse_version
from manybuild.plan.axes import normalize_axis_value
from manybuild.plan.recipe import BUILD_PYTHON, TorchBuild
from manybuild.plan.row import MatrixRow, UnsupportedVariantError

PYTORCH_INDEX = "https://download.pytorch.org/whl"


def resolve_torch_version(requested_version: str, releases: ReleaseDatabase) -> str | None:
    """Return the newest torch release that matches `requested_version` (2.9.x for `2.9`)."""
    matching_versions = [
        version for version in releases.torch if f"{version}.".startswith(f"{requested_version}.")
    ]
    return (
        max(matching_versions, key=parse_version)
        if matching_versions and "." in requested_version
        else None
    )


def select_torch_build(row: MatrixRow) -> tuple[TorchBuild, str]:
    """Return the torch build for `row`, and its C++ ABI."""
    if installed_torch := row.context.host.torch:
        return installed_torch, row.variables["abi"]
    version = resolve_torch_version(row.axes["torch"], row.context.releases)
    assert version
    release, arch = row.context.releases.torch[version], row.variables["arch"]
    builds, pypi_accel = (
        (release.builds, release.pypi)
        if arch == "x86_64"
        else (release.aarch64_builds, release.aarch64_pypi)
    )
    description = f"torch {version}" if arch == "x86_64" else f"torch {version} on {arch}"
    if (python := row.axes.get("python", BUILD_PYTHON)) not in release.python:
        raise UnsupportedVariantError(f"{description} has no build for Python {python}")
    accelerator = _select_torch_accelerator(row, list(builds), description)
    accel = str(accelerator)
    abi = builds[accel]
    if row.axes.get("abi", abi) != abi:
        raise UnsupportedVariantError(
            f"{description} for {accel} has the {abi} ABI, not {row.axes['abi']}"
        )
    if "conda" in row.settings.package.outputs and (
        row.axes.get("abi") == "pre-cxx11" or accelerator.rocm_version
    ):
        raise UnsupportedVariantError(
            "conda-forge's pytorch has the cxx11 ABI only, and no ROCm build"
        )
    cxx_standard = row.settings.build.cxx_standard
    if cxx_standard and cxx_standard < release.cxx_standard:
        raise UnsupportedVariantError(
            f"{description} requires C++{release.cxx_standard}, not C++{cxx_standard}"
        )
    is_on_pypi = accel == pypi_accel and python not in release.index_only_python
    index = _resolve_torch_index(row) or (
        "" if is_on_pypi else f"{PYTORCH_INDEX}/{accelerator.tag}"
    )
    return TorchBuild(version=version, accel=accel, index=index, gpu_archs=release.gpu_archs), abi


def format_exact_requirement(torch: TorchBuild) -> str:
    """Return a requirement that matches `torch` and no other build of the same version.

    PyPI's build has no local version, and `==2.9.1` also matches `2.9.1+cpu`.
    """
    return torch.requirement if torch.index else f"torch==={torch.version}"


def _select_torch_accelerator(
    row: MatrixRow, build_names: list[str], description: str
) -> Accelerator:
    builds = list(filter(None, map(Accelerator.try_parse, build_names)))
    requested, torch_cuda = row.accelerator, _parse_torch_cuda(row)
    same_major_builds = [
        build for build in builds if build.cuda_version and build.has_same_major(requested)
    ]
    if torch_cuda == "nearest" and same_major_builds:
        minor = requested.version_info[1]
        requested = min(same_major_builds, key=lambda build: abs(build.version_info[1] - minor))
    elif requested.cuda_version and isinstance(torch_cuda, Accelerator):
        if not torch_cuda.has_same_major(requested):
            raise UnsupportedVariantError(
                f"torch for {torch_cuda} cannot be extended with {requested}, another major version"
            )
        requested = torch_cuda
    if matching_build := next(filter(requested.includes, builds), None):
        return matching_build
    alternatives = [str(build) for build in builds if build.kind is requested.kind] or build_names
    hint = ""
    if same_major_builds and not torch_cuda:
        hint = '; toolchain.torch-cuda = "nearest" allows another minor version'
    raise UnsupportedVariantError(
        f"{description} has no {requested} build, only {', '.join(alternatives)}{hint}"
    )


def _parse_torch_cuda(row: MatrixRow) -> Accelerator | Literal["nearest"] | None:
    """Return the `toolchain.torch-cuda` setting of `row`, or None if it is not set."""
    if not (text := row.settings.toolchain.torch_cuda):
        return None
    text = normalize_axis_value("accel", f"cuda-{text}" if text[0].isdigit() else text)
    if text == "nearest":
        return "nearest"
    accelerator = Accelerator.try_parse(text)
    if not accelerator or not accelerator.cuda_version or len(accelerator.version_info) != 2:
        fix = 'Write torch\'s CUDA version, as "12.8", or "nearest".'
        raise row.make_error("toolchain.torch-cuda", f"unknown CUDA version {text}", fix)
    return accelerator


def _resolve_torch_index(row: MatrixRow) -> str:
    index = row.settings.toolchain.torch_index
    if not index or "://" in index:
        return index
    return os.path.abspath(row.context.project.directory / os.path.expanduser(index))
