"""NVIDIA's compatibility rule between a driver and a CUDA toolkit."""

from manybuild.compat.release_database import parse_version


def is_cuda_supported(
    cuda_version: str, driver_cuda_version: str, *, needs_ptx_jit: bool = False
) -> bool:
    """Return whether a driver for up to `driver_cuda_version` runs code from `cuda_version`.

    Machine code requires a driver for the same major version or later (minor version
    compatibility). With `needs_ptx_jit`, the minor version is compared too.
    """
    component_count = 2 if needs_ptx_jit else 1
    required_version = parse_version(cuda_version)[:component_count]
    return required_version <= parse_version(driver_cuda_version)[:component_count]
