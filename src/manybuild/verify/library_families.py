"""Classify shared libraries by name: GPU driver, CUDA, ROCm, torch or sanitizer."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from manybuild.binary.binary_info import BinaryInfo, strip_auditwheel_hash
from manybuild.compat.accelerator import AcceleratorKind
from manybuild.package import policy

DRIVER_GLOBS = policy.DRIVER_LIBRARIES
SANITIZER_GLOBS = policy.SANITIZER_LIBRARIES
ROCM_GLOBS = policy.ROCM_LIBRARIES
# Libraries that contain kernels, or compile them at run time.
CUDA_KERNEL_GLOBS = (
    *("libcublas*.so*", "libcudnn*.so*", "libcufft*.so*", "libcurand.so*", "libcusolver*.so*"),
    *("libcusparse*.so*", "libcutensor*.so*", "libcudss*.so*", "libnccl.so*", "libnpp*.so*"),
    *("libnvjpeg*.so*", "libnvrtc*.so*", "libnvJitLink.so*", "libnvinfer*.so*", "libnvshmem*.so*"),
)
ROCM_KERNEL_GLOBS = (
    *("libhip[bfrs]*.so*", "librocblas.so*", "librocfft.so*", "librocrand.so*"),
    *("librocsolver.so*", "librocsparse.so*", "librccl.so*", "libMIOpen.so*"),
)
CUDA_GLOBS = (
    *CUDA_KERNEL_GLOBS,
    *("libcudart.so*", "libcupti.so*", "libcufile*.so*", "libnvToolsExt.so*"),
    *("libnvblas.so*", "libnvfatbin.so*"),
)
TORCH_CUDA_GLOBS = ("libtorch_cuda*.so", "libc10_cuda.so", "libtorch_nvshmem.so")
TORCH_ROCM_GLOBS = ("libtorch_hip.so", "libc10_hip.so")
TORCH_GLOBS = (
    *("libtorch.so", "libtorch_cpu.so", "libtorch_python.so", "libtorch_global_deps.so"),
    *("libc10.so", *TORCH_CUDA_GLOBS, *TORCH_ROCM_GLOBS),
)


def matches_any_glob(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def is_library_in_family(library_name: str, globs: Iterable[str]) -> bool:
    return matches_any_glob(strip_auditwheel_hash(library_name), globs)


def is_binary_in_family(binary: BinaryInfo, globs: Iterable[str]) -> bool:
    return any(
        is_library_in_family(name, globs) for name in {binary.name, binary.soname or binary.name}
    )


def is_bundled(binary: BinaryInfo) -> bool:
    """Return whether `binary` was copied in by auditwheel or belongs to a GPU vendor's toolkit."""
    is_repaired = (
        re.match(r"[^/]*\.libs/", binary.path) or strip_auditwheel_hash(binary.name) != binary.name
    )
    return bool(is_repaired) or is_binary_in_family(binary, CUDA_GLOBS + ROCM_GLOBS)


def get_library_platform(library_name: str) -> AcceleratorKind | None:
    """Return the kind of GPU that `library_name` requires, or None if it requires no GPU."""
    if is_library_in_family(library_name, CUDA_GLOBS + DRIVER_GLOBS + TORCH_CUDA_GLOBS):
        return AcceleratorKind.CUDA
    if is_library_in_family(library_name, ROCM_GLOBS + TORCH_ROCM_GLOBS):
        return AcceleratorKind.ROCM
    return None
