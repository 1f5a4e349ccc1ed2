"""nvcc's steps as pool jobs: the output equals nvcc's, and is cached per GPU architecture."""

import json
import subprocess
from collections import Counter

import pytest
from support.conda_tools import get_cuobjdump_path

KERNEL_SOURCE = """
%s
namespace { __global__ void hidden(float *x) { x[threadIdx.x] *= %s; } }
template <int N> __global__ void add(float *x) { int idle; x[threadIdx.x] += N; }
extern "C" int answer(void) { return 7; }
void launch(float *x) { hidden<<<1, 1>>>(x); add<3><<<1, 1>>>(x); }
"""


def count_device_steps(project):
    """Return how many times each device step ran in the last build of `project`."""
    events = json.loads((project.directory / "dist/logs/profile.json").read_text())["traceEvents"]
    names = (event["name"].partition("kernel.cu ")[2] for event in events)
    return Counter(name for name in names if name.startswith(("cicc", "ptxas")))


def get_unique_constant(project):
    """Return a number that prevents reuse of other runs' PTX from the shared cache."""
    return abs(hash(project._unique_comment)) % 1_000_000 + 2


def configure_script_project(
    project, gpu_archs, command, *, cuda="12.8", include="", python=("3.12",)
):
    project.write_files({"kernel.cu": KERNEL_SOURCE % (include, get_unique_constant(project))})
    return project.write_config(
        f"""
        matrix.accel = ["cuda-{cuda}"]
        build.gpu-archs = {json.dumps(gpu_archs)}
        build.backend = "script"
        build.command = '''{command}'''
        package.name = "kernels"
        package.version = "1"
        package.outputs = ["archive"]
        """,
        python=python,
    )


BUILD_LIBRARY_COMMAND = """
nvcc -c kernel.cu -o kernel.o -Xcompiler -fPIC $FLAGS
mkdir $MANYBUILD_PREFIX/lib && nvcc -shared kernel.o -o $MANYBUILD_PREFIX/lib/libkernels.so
"""


@pytest.mark.parametrize("cuda", ["12.4", "13.0"])
def test_object_and_warnings_match_plain_nvcc(project_with_toolchains, tmp_path, cuda):
    # A call with --keep is passed to nvcc unsplit. The source name is the one that manybuild uses.
    source_name_options = " ".join(
        f"{tool} --orig_src_{kind}_name=./kernel.cu"
        for tool in ("-Xcudafe", "-Xcicc")
        for kind in ("path", "file")
    )
    plain_nvcc_command = (
        f"nvcc -c kernel.cu -o plain.o -Xcompiler -fPIC --keep {source_name_options} 2> "
        f"{tmp_path}/plain.txt"
    )
    command = f"""
        nvcc -c kernel.cu -o split.o -Xcompiler -fPIC -MD -MF split.d 2> {tmp_path}/split.txt
        {plain_nvcc_command}
        cp split.o split.d plain.o {tmp_path}
        {BUILD_LIBRARY_COMMAND}
    """
    configure_script_project(
        project_with_toolchains, ["8.0", "9.0+PTX"], command, cuda=cuda
    ).build_single_variant()
    assert (tmp_path / "split.o").read_bytes() == (tmp_path / "plain.o").read_bytes()
    assert "idle" in (stderr := (tmp_path / "split.txt").read_text())
    assert stderr == (tmp_path / "plain.txt").read_text()
    assert (tmp_path / "split.d").read_text().startswith("split.o: kernel.cu ")


def test_added_arch_compiles_only_its_steps(project_with_toolchains, tmp_path):
    configure_script_project(
        project_with_toolchains, ["7.5", "8.0"], BUILD_LIBRARY_COMMAND
    ).build_single_variant()
    variant = configure_script_project(
        project_with_toolchains, ["7.5", "8.0", "9.0"], BUILD_LIBRARY_COMMAND
    ).build_single_variant("--profile")
    assert count_device_steps(project_with_toolchains) == {"cicc compute_90": 1, "ptxas sm_90": 1}
    library = variant.extract_archive(tmp_path) / "lib/libkernels.so"
    listing = subprocess.check_output([get_cuobjdump_path(), "-lelf", library], text=True)
    assert all(f"sm_{arch}" in listing for arch in (75, 80, 90))


def test_identical_ptx_assembled_once(project_with_toolchains):
    headers = """python -c 'import sysconfig; print(sysconfig.get_path("include"))'"""
    flags = f'FLAGS="-lineinfo -I$({headers})"'
    project = configure_script_project(
        project_with_toolchains,
        ["8.0"],
        flags + BUILD_LIBRARY_COMMAND,
        include="#include <Python.h>",
        python=["3.11", "3.12"],
    )
    project.run_build("--profile")
    assert count_device_steps(project_with_toolchains) == {"cicc compute_80": 2, "ptxas sm_80": 1}


def test_python_independent_kernel_preprocessed_once(project_with_toolchains):
    # Like torch, build in a directory that is named after the Python version.
    command = """
        FLAGS=-I$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
        mkdir "temp-$MANYBUILD_AXIS_PYTHON" && cd "temp-$MANYBUILD_AXIS_PYTHON"
    """ + BUILD_LIBRARY_COMMAND.replace("kernel.cu", '"$MANYBUILD_PROJECT/kernel.cu"')
    project = configure_script_project(
        project_with_toolchains,
        ["8.0"],
        command,
        include="#include <cub/version.cuh>",
        python=["3.11", "3.12"],
    )
    logs = "".join(variant.log for variant in project.run_build().values())
    assert logs.count("manybuild: reused without preprocessing") == 1


def test_device_error_reported_once_with_line(project_with_toolchains):
    invalid_source = "#ifdef __CUDA_ARCH__\n__device__ int f() { return absent; }\n#endif"
    project = configure_script_project(
        project_with_toolchains, ["8.0", "9.0"], BUILD_LIBRARY_COMMAND, include=invalid_source
    )
    log = project.build_single_variant(status=1).log
    assert log.count('kernel.cu(3): error: identifier "absent" is undefined') == 1
