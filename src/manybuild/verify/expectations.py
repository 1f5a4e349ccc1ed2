"""The expected properties of an artifact, derived from its Recipe or else from its name."""

import re

from msgspec import Struct

from manybuild.compat.accelerator import AcceleratorKind
from manybuild.compat.gpu_archs import GpuArch
from manybuild.compat.release_database import load_default_releases
from manybuild.config.checks import VerifySettings
from manybuild.config.sizes import parse_size
from manybuild.package import policy
from manybuild.plan import torch
from manybuild.plan.recipe import Recipe
from manybuild.verify import library_families
from manybuild.verify.description import DeclaredMetadata

# manybuild's and libtorch's label, and flash-attention's.
_PRE_CXX11_LABEL = re.compile(r"pre[._-]?cxx11|cxx11[._-]?abi[._-]?false")
_CUDA_LABEL = re.compile(r"(?<![a-z])(?:cu|cuda)[._-]?(1\d|[89])[\d.]*(?:x|(?=torch)|(?![a-z]))")


class Expectations(Struct, frozen=True, kw_only=True):
    """The properties to verify. A field is None if there is no expectation for it."""

    accel: AcceleratorKind | None = None
    cuda_major: str | None = None
    cuda_release: str | None = None  # As in 12.8.
    gpu_archs: tuple[str, ...] = ()  # In the binary parsers' format, as in sm_90 and compute_90.
    abi: str | None = None
    uses_torch: bool = False
    arch: str | None = None
    min_glibc: str | None = None
    python: str | None = None
    label: str = ""
    max_size: int | None = None
    excluded_libraries: tuple[str, ...] = (
        library_families.DRIVER_GLOBS + library_families.SANITIZER_GLOBS
    )
    uses_toolchain_file: bool = False
    exemptions: VerifySettings = VerifySettings()


def get_recipe_expectations(recipe: Recipe, metadata: DeclaredMetadata) -> Expectations:
    # Without the abi axis, the project selects the ABI, and the artifact name omits it.
    abi = recipe.abi if "abi" in recipe.axes or recipe.torch else None
    return Expectations(
        accel=recipe.accelerator.kind,
        cuda_major=recipe.cuda and recipe.cuda.partition(".")[0],
        cuda_release=recipe.cuda,
        gpu_archs=tuple(
            target for name in recipe.gpu_archs for target in GpuArch.parse(name).code_targets
        ),
        abi=abi,
        uses_torch=bool(recipe.torch),
        arch=recipe.arch,
        min_glibc=metadata.min_glibc
        or (recipe.platform.min_os_version if recipe.is_portable else None),
        python=recipe.python,
        label=recipe.label,
        max_size=parse_size(recipe.package.max_size) if recipe.package.max_size else None,
        excluded_libraries=tuple(policy.list_excluded_globs(recipe)),
        uses_toolchain_file=recipe.uses_toolchain_file,
        exemptions=recipe.verify,
    )


def infer_expectations_from_name(metadata: DeclaredMetadata) -> Expectations:
    # The label takes precedence: `jax-cuda12-plugin 1.0+cpu` would be for the CPU.
    accel, cuda_major = _parse_accel(metadata.label) or _parse_accel(metadata.name) or (None, None)
    text = f"{metadata.label} {metadata.name}"
    torch_match = re.search(r"(?<![a-z])torch(\d+\.\d+(?:\.\d+)?)", text.replace("-", "."))
    if _PRE_CXX11_LABEL.search(text):
        abi: str | None = "pre-cxx11"
    elif "cxx11" in text:
        abi = "cxx11"
    else:
        abi = _get_torch_abi(torch_match[1]) if torch_match else None
    return Expectations(
        accel=accel,
        cuda_major=cuda_major,
        cuda_release=_find_cuda_release(metadata, cuda_major) if cuda_major else None,
        abi=abi,
        uses_torch=bool(torch_match),
        min_glibc=metadata.min_glibc,
    )


def _find_cuda_release(metadata: DeclaredMetadata, major: str) -> str | None:
    """Return the CUDA release of `major` that the label or name in `metadata` specifies, or None.

    In a project name, as in nvidia-dali-cuda120, `cuda120` means 12.0 or any later 12.x.
    """
    match = re.search(rf"(?<![a-z])cu(?:da)?[._-]?{major}\.?(\d)(?!\d)", metadata.label)
    match = match or re.search(rf"(?<![a-z])cu{major}(\d)(?!\d)", metadata.name)
    release = f"{major}.{match[1]}" if match else None
    return release if release in load_default_releases().cuda else None


def _parse_accel(text: str) -> tuple[AcceleratorKind, str | None] | None:
    if cuda_match := _CUDA_LABEL.search(text):
        return AcceleratorKind.CUDA, cuda_match[1]
    if re.search(r"(?<![a-z])rocm[._-]?\d", text):
        return AcceleratorKind.ROCM, None
    return (AcceleratorKind.CPU, None) if re.search(r"(?<![a-z])cpu(?![a-z])", text) else None


def _get_torch_abi(version: str) -> str | None:
    """Return the C++ ABI of torch `version` if all its builds have the same one, or else None."""
    releases = load_default_releases()
    release = torch.resolve_torch_version(version, releases)
    abis = set(releases.torch[release].builds.values()) if release else set()
    return abis.pop() if len(abis) == 1 else None
