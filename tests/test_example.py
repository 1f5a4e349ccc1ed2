import re
import subprocess

from support import conda_tools


def test_example_matrix_builds_with_expected_gpu_archs(project_with_toolchains, tmp_path):
    variants = project_with_toolchains.copy_saxpy_example().run_build()
    assert len(variants) == 6
    assert all("correct on the" in variant.log for variant in variants.values())
    assert variants["cp312-cpu"].wheel.name.startswith("saxpy-1.0.0-")
    for variant_id, oldest_cubin in {
        "cp313-cu128": "sm_70.cubin",
        "cp312-cu130": "sm_75.cubin",
    }.items():
        expected_code = {oldest_cubin, "sm_80.cubin", "sm_90.cubin", "sm_90.ptx"}
        command = [
            conda_tools.get_cuobjdump_path(),
            "-lelf",
            "-lptx",
            variants[variant_id].extract_binary(tmp_path),
        ]
        assert (
            set(re.findall(r"sm_\d+\.\w+", subprocess.check_output(command, text=True)))
            == expected_code
        )


def test_aarch64_is_cross_built_and_tested_under_qemu(project_with_toolchains, tmp_path):
    variant = project_with_toolchains.copy_saxpy_example(
        'arch = ["aarch64"]'
    ).build_single_variant()
    assert variant.wheel.name == "saxpy-1.0.0-cp312-cp312-manylinux_2_28_aarch64.whl"
    binary = variant.extract_binary(tmp_path, ["-gnu.so"])
    assert binary.name == "_saxpy.cpython-312-aarch64-linux-gnu.so"
    assert binary.read_bytes()[18] == 183  # e_machine is EM_AARCH64.
    assert "correct on the CPU" in variant.log


def test_hip_variant_has_amd_gpu_archs(project_with_toolchains, tmp_path, rocm):
    variant = project_with_toolchains.copy_saxpy_example(
        f'accel = ["{rocm}"]'
    ).build_single_variant()
    assert f"accel={rocm} abi=cxx11: correct" in variant.log
    gpu_archs = re.findall(
        rb"amdgcn-amd-amdhsa--(gfx\w+)", variant.extract_binary(tmp_path).read_bytes()
    )
    assert set(gpu_archs) == {b"gfx906", b"gfx90a"}
    assert not any("amdhip" in name for name in variant.read_wheel_members())
