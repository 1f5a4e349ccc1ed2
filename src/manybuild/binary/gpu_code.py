"""GPU code sizes by GPU architecture."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field

# The prefix of each GPU architecture's category name in the size breakdown.
SIZE_CATEGORY_PREFIX = "GPU code for "

# The compute capabilities of Jetson's integrated GPUs, with 8.7 as 87.
INTEGRATED_CAPABILITIES = frozenset({53, 62, 72, 87, 101, 110})
_THOR_CAPABILITIES = frozenset({101, 110})  # CUDA 13 renamed 10.1 to 11.0.
# From this CUDA version on, Xavier and Orin also run machine code for discrete GPUs.
_UNIFIED_CUDA = (13, 2)
_UNIFIED_CAPABILITIES = frozenset({72, 87})


class GpuCode(Struct, frozen=True):
    # sm_90a for machine code, compute_90 for PTX, lto_90 for link-time IR, or gfx90a.
    gpu_arch: str = field(name="target")
    size: int  # Bytes in the file, after compression.

    @property
    def kind(self) -> str:
        """`sm`, `compute`, `lto` or `amd`."""
        return parse_gpu_arch(self.gpu_arch).kind


class GpuCodeStats:
    """The GPU code sizes and toolkit versions that the parsers accumulate for one binary."""

    def __init__(self) -> None:
        self.sizes: Counter[str] = Counter()
        self.cuda_versions: set[str] = set()  # Versions of the toolkits that compiled the code.
        # Exact versions such as 13.2.51, if the code records them.
        self.nvcc_versions: set[str] = set()

    def list_gpu_code(self) -> tuple[GpuCode, ...]:
        return tuple(
            GpuCode(gpu_arch, self.sizes[gpu_arch]) for gpu_arch in sort_gpu_archs(self.sizes)
        )


class CodeTarget(NamedTuple):
    """The parsed target of GPU code in a binary, such as `sm_90a`."""

    kind: str  # sm, compute, lto or amd.
    capability: int  # With 8.6 as 86. 0 for AMD.
    suffix: str  # "a", "f" or "". The whole name for AMD.

    @property
    def is_amd(self) -> bool:
        return self.kind == "amd"


def parse_gpu_arch(gpu_arch: str) -> CodeTarget:
    if match := re.fullmatch(r"(sm|compute|lto)_(\d+)([af]?)", gpu_arch):
        return CodeTarget(match[1], int(match[2]), match[3])
    return CodeTarget("amd", 0, gpu_arch)


def runs_on(gpu_arch: str, capability: int, cuda: str | None = None) -> bool:
    """Return whether code for `gpu_arch` runs on a GPU of `capability`, with 8.6 as 86.

    `cuda` is the version of the toolkit that compiled the code, or None if it is unknown.
    For integrated GPUs this follows DEVICE_REQUIREMENT in PyTorch's torch/cuda/__init__.py.
    """
    kind, number, suffix = parse_gpu_arch(gpu_arch)
    if kind not in ("sm", "compute"):
        return False
    if suffix == "a" or capability == number:
        return capability == number
    if kind == "compute" and not suffix:
        return capability > number
    if number in INTEGRATED_CAPABILITIES:
        return not suffix and {number, capability} == _THOR_CAPABILITIES
    if capability < number or capability // 10 != number // 10:
        return False
    if capability in _UNIFIED_CAPABILITIES and cuda:
        return tuple(map(int, re.findall(r"\d+", cuda))) >= _UNIFIED_CUDA
    return capability not in INTEGRATED_CAPABILITIES


def sort_gpu_archs(gpu_archs: Iterable[str]) -> list[str]:
    def get_sort_key(gpu_arch: str) -> tuple[int, int, int, str]:
        kind, number, suffix = parse_gpu_arch(gpu_arch)
        return ("sm", "compute", "lto", "amd").index(kind), number, len(suffix), suffix

    return sorted(set(gpu_archs), key=get_sort_key)
