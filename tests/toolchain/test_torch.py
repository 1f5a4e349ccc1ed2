"""torch variants: against real torch builds, and against a mock wheel for other sources."""

import functools
import json
import subprocess
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import conda_tools
from support.projects import MODULE_SOURCE, run_manybuild

from manybuild.binary import artifact

KERNEL_SOURCE = """
#include <c10/cuda/CUDAStream.h>
#include <cublas_v2.h>
#include <curand.h>
__global__ void kernel(int *out) { *out = 1; }
void launch(int *out) { kernel<<<1, 1, 0, c10::cuda::getCurrentCUDAStream()>>>(out); }
extern "C" int answer(void) {
  int version = 0;
  curandGetVersion(&version);
  return c10::Device(std::string("cuda:3")).index() * 10 + (version > 0);
}
"""
SETUP_PY = """
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
extension = CUDAExtension("tiny", ["module.cpp", "kernel.cu"], libraries=["curand"])
setup(name="tiny", version="1.0", install_requires=["torch>=1"], ext_modules=[extension],
      cmdclass={"build_ext": BuildExtension})
"""


def test_torch_extension_with_pre_cxx11_abi(project_with_toolchains, tmp_path):
    # The project's requirement would select another torch, and torch 2.6 does not support 10.3.
    files = {"setup.py": SETUP_PY, "module.cpp": MODULE_SOURCE, "kernel.cu": KERNEL_SOURCE}
    files["pyproject.toml"] = 'build-system.requires = ["setuptools", "torch>=2.9"]'
    project_with_toolchains.write_files(files).write_config("""
        matrix.accel = ["cuda-12.9"]
        matrix.torch = ["2.6.0"]
        toolchain = { torch-cuda = "12.4", compiler = "gcc-13" }
        build.gpu-archs = ["8.0", "10.3"]
        test.command = 'python -c "import torch, tiny; print(f\\"answer={tiny.answer()}\\")"'
    """)
    variant = project_with_toolchains.build_single_variant()
    assert variant.answer == 31
    assert variant["install"].endswith(" torch===2.6.0")
    members = variant.read_wheel_members()
    assert [name for name in members if ".so" in name] == ["tiny.cpython-312-x86_64-linux-gnu.so"]
    metadata = members["tiny-1.0+cu129.torch2.6.0.dist-info/METADATA"].decode()
    assert [line for line in metadata.splitlines() if "Dist: " in line] == [
        "Requires-Dist: torch==2.6.0"
    ]
    binary = variant.extract_binary(tmp_path).read_bytes()
    assert b"$ORIGIN/nvidia/curand/lib" in binary
    assert "-gencode=arch=compute_80,code=sm_80" in variant.log
    listing = subprocess.check_output(
        [conda_tools.get_cuobjdump_path(), "-lelf", variant.extract_binary(tmp_path)]
    )
    assert b"sm_80.cubin" in listing
    assert b"sm_103.cubin" in listing


def write_mock_torch_wheel(directory, cuda):
    directory.mkdir(parents=True)
    files = {
        "torch/__init__.py": "",
        "torch/version.py": f"__version__ = '2.9.1+cpu'\ncuda: str = {cuda!r}\n",
        "torch-2.9.1+cpu.dist-info/METADATA": "Metadata-Version: 2.1\n"
        "Name: torch\nVersion: 2.9.1+cpu\n",
        "torch-2.9.1+cpu.dist-info/WHEEL": "Wheel-Version: 1.0\n"
        "Root-Is-Purelib: true\nTag: py3-none-any\n",
        "torch-2.9.1+cpu.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(directory / "torch-2.9.1+cpu-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)


@pytest.fixture
def index_url(tmp_path):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_torch_from_custom_index(project_with_toolchains, tmp_path, index_url):
    write_mock_torch_wheel(tmp_path / "index" / tmp_path.parent.name / "torch", cuda=None)
    url = f"{index_url}/{tmp_path.parent.name}"
    project_with_toolchains.write_setuptools_project().write_config(f"""
        matrix.torch = ["2.9"]
        toolchain.torch-index = "{url}"
        package.torch-requires = ">=2.9,<2.10"
        build.before = "python -c 'import torch'"
    """)
    result = project_with_toolchains.run_command("build")
    assert f"torch==2.9.1+cpu --extra-index-url {url}" in result.stdout, result.stderr
    metadata = project_with_toolchains.build_single_variant().read_wheel_members()[
        "tiny-1.0+torch2.9.dist-info/METADATA"
    ]
    assert b"Requires-Dist: torch>=2.9,<2.10\n" in metadata


def test_torch_with_wrong_accelerator_rejected(project_with_toolchains, tmp_path):
    write_mock_torch_wheel(tmp_path / "wheels", cuda="12.8")
    project_with_toolchains.write_setuptools_project().write_config(
        'matrix.torch = ["2.9"]\ntoolchain.torch-index = "../wheels"'
    )
    assert (
        "built for cuda-12.8, not cpu"
        in project_with_toolchains.build_single_variant(status=1)["error"]
    )


@pytest.mark.slow
def test_conda_package_uses_conda_forge_pytorch(project_with_toolchains):
    source = """
        #include <c10/core/Device.h>
        extern "C" int answer(void) { return c10::Device(std::string("cuda:3")).index(); }
    """
    setup = SETUP_PY.replace("CUDAExtension", "CppExtension").replace(', libraries=["curand"]', "")
    files = {"setup.py": setup.replace("kernel.cu", "core.cpp"), "core.cpp": source}
    # PyPI's torch 2.6 has the old ABI, and conda-forge's the new one.
    project_with_toolchains.write_files(files | {"module.cpp": MODULE_SOURCE}).write_config("""
        matrix.torch = ["2.6"]
        package.outputs = ["conda"]
        test.command = 'python -c "import torch, tiny; print(f\\"answer={tiny.answer()}\\")"'
    """)
    variant = project_with_toolchains.build_single_variant()
    assert variant.answer == 3
    index_json = json.loads(
        artifact.read_artifact(variant.get_artifact(".conda")).metadata["info/index.json"]
    )
    assert run_manybuild("verify", variant.get_artifact(".conda")).returncode == 0
    assert {"pytorch ==2.6.0", "pytorch * cpu*"} <= set(index_json["depends"])
