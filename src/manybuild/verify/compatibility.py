"""Determine the GPUs, drivers and Linux distributions that an artifact runs on."""

import tomllib
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from manybuild.binary import gpu_code, manylinux
from manybuild.binary.artifact import Artifact
from manybuild.binary.binary_info import BinaryInfo
from manybuild.compat.gpu_archs import GpuArch
from manybuild.compat.release_database import load_default_releases
from manybuild.plan import miscompilations
from manybuild.verify import library_families

SupportLevel = Literal["native", "ptx", "partly", "no"]


class GpuSupport(Struct, frozen=True):
    gpu_arch: str = field(name="target")  # 8.6 or gfx90a
    examples: str
    support: SupportLevel


class DriverRequirement(Struct, frozen=True):
    cuda: str
    min_version: str | None = field(name="least")  # For machine code.
    min_version_for_ptx: str | None = field(name="for_ptx")


class Compatibility(Struct, frozen=True, kw_only=True):
    arch: str | None
    gpus: list[GpuSupport]
    drivers: list[DriverRequirement]  # One for each major version of CUDA.
    min_glibc: str | None = field(name="glibc")
    min_glibcxx: str | None = field(name="glibcxx")
    manylinux: str | None  # The oldest tag that provides the required symbol versions.
    distributions: list[str]  # The oldest compatible release of each distribution.


@cache
def _load_systems() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("systems.toml").read_text(encoding="utf-8"))


def analyze_compatibility(artifact: Artifact) -> Compatibility:
    archs = Counter(binary.arch for binary in artifact.binaries if binary.arch)
    arch = archs.most_common(1)[0][0] if archs else None
    versions = {
        v
        for b in artifact.binaries
        if b.arch == arch
        for v in artifact.get_system_symbol_versions(b)
    }
    glibc, glibcxx = (
        manylinux.find_newest_version(versions, family) for family in ("GLIBC", "GLIBCXX")
    )
    uses_musl = any("musl" in name for binary in artifact.binaries for name in binary.needed)
    policy = manylinux.find_oldest_policy(arch, versions) if arch and not uses_musl else None
    distributions = _list_compatible_distributions(glibc, glibcxx) if arch and not uses_musl else []
    project_binaries = [b for b in artifact.binaries if not library_families.is_bundled(b)]
    project_binaries = project_binaries or list(artifact.binaries)
    return Compatibility(
        arch=arch,
        gpus=_list_gpu_support(project_binaries, arch),
        drivers=_list_driver_requirements(project_binaries),
        min_glibc=glibc,
        min_glibcxx=glibcxx,
        manylinux=policy.name if policy else None,
        distributions=distributions,
    )


def list_compiler_warnings(artifact: Artifact) -> list[str]:
    """Describe the known defects of each nvcc that compiled non-bundled code in `artifact`."""
    binaries = [b for b in artifact.binaries if b.gpu_code and not library_families.is_bundled(b)]
    exact_versions = {version for binary in binaries for version in binary.nvcc_versions}
    releases = {version for binary in binaries for version in binary.cuda_versions}
    releases -= {version.rpartition(".")[0] for version in exact_versions}
    versions = sorted(exact_versions | releases, key=manylinux.get_version_sort_key)
    return [warning for version in versions for warning in miscompilations.list_warnings(version)]


def get_support_level(
    gpu_archs: Collection[str], device_arch: str, cuda: str | None = None
) -> SupportLevel:
    """Return the support level on `device_arch` of code for `gpu_archs` from CUDA `cuda`."""
    if not device_arch[0].isdigit():
        return "native" if device_arch in gpu_archs else "no"
    capability = GpuArch(device_arch).capability
    compatible_archs = (t for t in gpu_archs if gpu_code.runs_on(t, capability, cuda))
    kinds = {gpu_code.parse_gpu_arch(gpu_arch).kind for gpu_arch in compatible_archs}
    return "native" if "sm" in kinds else "ptx" if "compute" in kinds else "no"


def group_gpu_archs_by_binary(binaries: Iterable[BinaryInfo]) -> dict[str, set[str]]:
    """Return the GPU architectures of each of `binaries` that has GPU code.

    Standalone GPU code files have one architecture each, so they form a single entry.
    """
    archs_by_binary: dict[str, set[str]] = {}
    for binary in binaries:
        if binary.gpu_code:
            archs_by_binary.setdefault(_get_group_name(binary), set()).update(binary.gpu_archs)
    return archs_by_binary


def _get_group_name(binary: BinaryInfo) -> str:
    return "the set of standalone GPU code files" if binary.kind == "gpu code" else binary.path


def _get_oldest_cuda(binaries: Iterable[BinaryInfo], group_name: str) -> str | None:
    versions = (v for b in binaries if _get_group_name(b) == group_name for v in b.cuda_versions)
    return min(versions, key=manylinux.get_version_sort_key, default=None)


def _list_gpu_support(binaries: list[BinaryInfo], arch: str | None) -> list[GpuSupport]:
    systems, arch_sets = _load_systems(), group_gpu_archs_by_binary(binaries)
    cuda_versions = {name: _get_oldest_cuda(binaries, name) for name in arch_sets}
    parsed_archs = [
        gpu_code.parse_gpu_arch(gpu_arch)
        for gpu_arch in gpu_code.sort_gpu_archs(set().union(*arch_sets.values()))
    ]
    examples_by_arch: dict[str, str] = {}
    if capabilities := {number for kind, number, _ in parsed_archs if kind != "amd"}:
        known_gpus = systems["nvidia"] | (systems["nvidia-arm"] if arch == "aarch64" else {})
        for number in sorted(capabilities | set(map(int, known_gpus))):
            examples = known_gpus.get(str(number)) or systems["nvidia-arm"].get(str(number), "")
            examples_by_arch[f"{number // 10}.{number % 10}"] = examples
    examples_by_arch |= {
        name: systems["amd"].get(name, "") for kind, _, name in parsed_archs if kind == "amd"
    }

    def get_overall_support(device_arch: str) -> SupportLevel:
        is_amd = not device_arch[0].isdigit()
        levels = {
            get_support_level(gpu_archs, device_arch, cuda_versions[name])
            for name, gpu_archs in arch_sets.items()
            if any(gpu_code.parse_gpu_arch(gpu_arch).is_amd == is_amd for gpu_arch in gpu_archs)
        }
        if "no" in levels:
            return "no" if len(levels) == 1 else "partly"
        return "ptx" if "ptx" in levels else "native"

    return [
        GpuSupport(device_arch, examples, get_overall_support(device_arch))
        for device_arch, examples in examples_by_arch.items()
    ]


def _list_driver_requirements(binaries: list[BinaryInfo]) -> list[DriverRequirement]:
    versions = sorted(
        {v for binary in binaries for v in binary.cuda_versions}, key=manylinux.get_version_sort_key
    )
    newest_by_major = {version.partition(".")[0]: version for version in versions}
    has_ptx = any(t.startswith("compute_") for binary in binaries for t in binary.gpu_archs)
    drivers = []
    for major, version in newest_by_major.items():
        exact_release = load_default_releases().cuda.get(version)
        release = exact_release or load_default_releases().cuda.get(f"{major}.0")
        ptx_driver = exact_release.driver if exact_release and has_ptx else None
        drivers.append(
            DriverRequirement(version, release.min_driver if release else None, ptx_driver)
        )
    return drivers


def _list_compatible_distributions(glibc: str | None, glibcxx: str | None) -> list[str]:
    sort_key, distributions = manylinux.get_version_sort_key, []
    for name, releases in _load_systems()["distributions"].items():
        compatible_releases = (
            release
            for release, release_glibc, release_glibcxx in releases
            if sort_key(release_glibc) >= sort_key(glibc or "")
            and sort_key(release_glibcxx) >= sort_key(glibcxx or "")
        )
        if oldest_release := next(compatible_releases, None):
            distributions.append(f"{name} {oldest_release}")
    return distributions
