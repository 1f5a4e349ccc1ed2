"""source = "system", with the host's gcc and a real CUDA toolkit in NVIDIA's standard layout."""

import shutil
import sys

import pytest
from support import conda_tools, nvml

from manybuild.toolchain import cuda, managed, requests, system
from manybuild.util.files import write_script

KERNEL_SOURCE = (
    '__global__ void kernel(int *out) { *out = 1; }\nextern "C" int answer() { return 5; }\n'
)
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs the machine's own g++")


@pytest.fixture
def cuda_home(toolchains, tmp_path):
    toolkit = managed.get_managed_cuda(
        conda_tools.install_conda_packages(
            *requests.get_libraries_request("x86_64", "2.28", "12.8", ()).specs
        )
    )
    cuda.create_cuda_home(home := tmp_path / "cuda", toolkit)
    write_script(home / "bin/nvcc", f'exec {toolkit.bin_directory}/nvcc "$@"')
    version_parts = {"MAJOR": 9, "MINOR": 3, "PATCHLEVEL": 1}
    lines = (f"#define CUDNN_{name} {number}\n" for name, number in version_parts.items())
    (home / "include/cudnn_version.h").write_text("".join(lines))
    return home


def test_system_cuda_builds_and_rejects_version_mismatch(project_with_toolchains, cuda_home):
    project_with_toolchains.write_cmake_project(
        {"kernel.cu": KERNEL_SOURCE}, languages="C CXX CUDA"
    ).write_config("""
        matrix.accel = ["cuda-12.8", "cuda-11.8"]
        matrix.cudnn = ["9", "8"]
        toolchain = { source = "system", packages = ["cudnn {cudnn}.*"] }
        build.gpu-archs = ["8.0"]
    """)
    variants = project_with_toolchains.run_build(env={"CUDA_HOME": str(cuda_home)}, status=1)
    built_variant = variants["cp312-cu128-9"]
    assert built_variant.answer == 5
    assert "cudnn 9.3.1" in built_variant.manifest["toolchain"]["system"]
    assert "compiler" not in built_variant.manifest["toolchain"]
    assert "has cudnn 9.3.1" in variants["cp312-cu128-8"]["error"]
    assert variants["cp312-cu118-9"]["findings"][0]["cause"] == "cuda-version-mismatch"


def test_local_build_prefers_installed_cuda(project_with_toolchains, cuda_home, tmp_path):
    project_with_toolchains.write_cmake_project(
        {"kernel.cu": KERNEL_SOURCE}, languages="C CXX CUDA"
    )
    env = nvml.create_mock_gpu_env(tmp_path, gpu_count=1) | {"CUDA_HOME": str(cuda_home)}
    options = ["--local", "--python", sys.executable, "--set", "toolchain.source=system"]
    assert project_with_toolchains.build_single_variant(*options, env=env)["id"].endswith("-cu128")


def test_min_glibc_detected_unless_configured(project_with_toolchains):
    # pthread_create moved into libc with 2.34.
    source = "#include <pthread.h>\nvoid *start = pthread_create;\nint answer(void) { return 1; }\n"
    project_with_toolchains.write_setuptools_project(source).write_config(
        'toolchain.source = "system"'
    )
    assert "manylinux_2_34_x86_64" in project_with_toolchains.build_single_variant().wheel.name
    project_with_toolchains.write_config('toolchain = { source = "system", glibc = "2.28" }')
    assert (
        "too-recent versioned symbols" in project_with_toolchains.build_single_variant(status=1).log
    )


def test_component_version_from_indirect_macros(tmp_path):
    (tmp_path / "NvInferVersion.h").write_text(
        "".join(
            f"#define TRT_{part}_ENTERPRISE {n}\n#define NV_TENSORRT_{part} TRT_{part}_ENTERPRISE\n"
            for part, n in [("MAJOR", 10), ("MINOR", 13), ("PATCH", 2)]
        )
    )
    toolkit = system.CudaToolkit(
        bin_directory=tmp_path,
        include_directory=tmp_path,
        lib_directory=tmp_path,
        nvvm_directory=tmp_path,
        identity="",
    )
    assert system.get_component_versions(toolkit)["tensorrt"] == "10.13.2"


def test_hipcc_recompiles_after_device_only_change(project_with_toolchains, rocm, tmp_path):
    kernel = """
        #include <hip/hip_runtime.h>
        __global__ void kernel(int *out) {
        #ifdef __gfx90a__
          *out = VALUE;
        #endif
        }
    """
    options = 'extra_objects=["kernel.o"], libraries=["amdhip64"]'
    project_with_toolchains.write_setuptools_project(extension=options).write_files(
        {"kernel.cu": kernel}
    )
    for value in (0x51525354, 0x61626364):
        variant = project_with_toolchains.write_config(f"""
            matrix.accel = ["{rocm}"]
            build.gpu-archs = ["gfx906", "gfx90a"]
            build.before = "hipcc -O2 -fPIC -DVALUE={value} -c kernel.cu -o kernel.o"
        """).build_single_variant()
        assert "manybuild: compiled kernel.cu" in variant.log
        assert value.to_bytes(4, "little") in variant.extract_binary(tmp_path).read_bytes()
