"""Detect the host's GPUs: NVIDIA GPUs and driver through NVML, AMD GPUs through sysfs."""

import os
from pathlib import Path

from msgspec import Struct, field
lazy import pynvml  # type: ignore[import-untyped]

from manybuild.util.run_cache import cache_per_run

_AMD_TOPOLOGY_DIRECTORY = Path("/sys/class/kfd/kfd/topology/nodes")


class Gpu(Struct, frozen=True):
    name: str
    arch: str  # The compute capability, such as "8.6".


class NvidiaDriver(Struct, frozen=True):
    version: str
    max_cuda_version: str = field(name="cuda")  # The newest CUDA that it fully supports.
    gpus: list[Gpu]


@cache_per_run
def get_nvidia_driver() -> NvidiaDriver | None:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            )
            for handle in handles
        ]
        major, remainder = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
        return NvidiaDriver(pynvml.nvmlSystemGetDriverVersion(), f"{major}.{remainder // 10}", gpus)
    except pynvml.NVMLError:
        return None


def list_nvidia_archs() -> list[str]:
    driver = get_nvidia_driver()
    return list(dict.fromkeys(gpu.arch for gpu in driver.gpus)) if driver else []


def list_amd_archs() -> list[str]:
    """Return the architectures of the host's AMD GPUs.

    The kernel reports version 9.0.10 as 90010, which is gfx90a, and CPUs as 0.
    """
    if not os.access("/dev/kfd", os.W_OK):
        return []
    archs = []
    for node in _AMD_TOPOLOGY_DIRECTORY.glob("*/properties"):
        tokens = node.read_text().split() if os.access(node, os.R_OK) else []
        properties = dict(zip(tokens[::2], tokens[1::2], strict=False))
        if version := int(properties.get("gfx_target_version", 0)):
            archs.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return archs
