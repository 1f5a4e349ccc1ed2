"""A mock of the NVIDIA driver's NVML library."""

import subprocess

from support import conda_tools

SOURCE = r"""
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = handle; return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { strcpy(name, "GPU"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) {
  *major = 8; *minor = 6; return 0;
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.54"); return 0; }
"""


def create_mock_gpu_env(directory, *, gpu_count, cuda_version=12040):
    """Return the environment for `gpu_count` mock GPUs (8.6) and a `cuda_version` driver."""
    gcc = conda_tools.install_conda_packages("gcc_impl_linux-64 14.*", "sysroot_linux-64 2.28.*")
    (directory := directory / f"driver-{gpu_count}").mkdir()
    command = [gcc / "bin/x86_64-conda-linux-gnu-gcc", "-shared", "-fPIC", f"-DGPUS={gpu_count}"]
    command += [f"-DCUDA={cuda_version}", "-x", "c", "-", "-o", directory / "libnvidia-ml.so.1"]
    subprocess.run(command, input=SOURCE.encode(), check=True)
    return {"LD_LIBRARY_PATH": str(directory)}
