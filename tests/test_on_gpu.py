"""Tests that need a real NVIDIA GPU and a system CUDA toolkit, and are skipped otherwise."""

import json
import subprocess
import sys

import pytest
from support.projects import copy_example, run_manybuild

from manybuild.host import gpus
from manybuild.toolchain import system

pytestmark = pytest.mark.skipif(
    min(map(float, gpus.list_nvidia_archs()), default=0) < 8
    or not next(system.list_cuda_toolkits(), None),
    reason="needs the CUDA toolkit and an NVIDIA GPU with compute capability 8.0 or later",
)
GPU_TEST_CODE = "import saxpy; assert saxpy.gpu_count() and saxpy.compute(2, [1], [3]) == [5]"


@pytest.fixture
def saxpy_project(project_with_toolchains):
    copy_example("saxpy", project_with_toolchains.directory)
    return project_with_toolchains


def test_doctor_report_matches_nvidia_smi():
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    report = run_manybuild("doctor").stdout
    for value in subprocess.check_output(query, text=True).splitlines()[0].split(", "):
        assert value in report


def test_local_build_installs_and_runs(saxpy_project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    venv_python = tmp_path / "venv/bin/python"
    saxpy_project.build_single_variant(
        "--local", "--install", "--python", venv_python, "--set=toolchain.source=system"
    )
    subprocess.run([venv_python, "-c", GPU_TEST_CODE], check=True)


def test_gpu_test_runs_only_for_compatible_code(saxpy_project, tmp_path):
    cuda, local_arch = next(system.list_cuda_toolkits())[0], gpus.list_nvidia_archs()[0]
    saxpy_project.write_config(
        f"""
        matrix.accel = ["cuda-{cuda}"]
        matrix.code = ["own", "ptx", "none"]
        toolchain.source = "system"
        build = {{ defines.SAXPY_GPU = "CUDA", gpu-archs = ["7.5"] }}
        test.command = 'python "$MANYBUILD_PROJECT/tests/check.py"'
        test.gpu-command = 'python -c "{GPU_TEST_CODE}"'
        rule = [
          {{ when.code = "own", build.gpu-archs = ["{local_arch}"] }},
          {{ when.code = "ptx", build.gpu-archs = ["7.5+PTX"] }},
        ]
        """,
        python=["{}.{}".format(*sys.version_info)],
    )
    *compatible_variants, incompatible_variant = saxpy_project.run_build().values()
    for variant in compatible_variants:
        assert variant.manifest["tests"][-1]["result"] == "passed"
        assert "correct on the GPU" in variant.log
    assert incompatible_variant.manifest["tests"][-1]["result"] == "not run"
    assert "correct on the CPU" in incompatible_variant.log

    subprocess.run(
        [sys.executable, "-m", "zipfile", "-e", incompatible_variant.wheel, tmp_path], check=True
    )
    with (log := tmp_path / "run.log").open("w") as output:
        subprocess.run([sys.executable, "-c", GPU_TEST_CODE], cwd=tmp_path, stderr=output)
    findings = json.loads(run_manybuild("diagnose", log, "--json").stdout)["findings"]
    assert findings[0]["cause"] == "cuda-arch-missing"
