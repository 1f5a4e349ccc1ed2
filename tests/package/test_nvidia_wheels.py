"""Wheels that link NVIDIA's libraries. The runtime and nvFatbin have the smallest downloads."""

import subprocess

import pytest
from uv import find_uv_bin

from manybuild.binary import artifact
from manybuild.cache.directory import Cache
from manybuild.package import nvidia_wheels, wheel_file
from manybuild.toolchain import requests
from manybuild.toolchain.environments import EnvironmentManager

SOURCE = """
int cudaRuntimeGetVersion(int *), nvFatbinVersion(unsigned *, unsigned *);
int answer(void) {
  int runtime; unsigned major, minor;
  cudaRuntimeGetVersion(&runtime);
  nvFatbinVersion(&major, &minor);
  return runtime / 1000 * 100 + major;
}
"""
CONFIGURATION = """
matrix.accel = ["cuda-12.8", "cuda-13.0"]
matrix.style = ["default", "manual"]
toolchain.packages = ["libnvfatbin-dev"]
verify.gpu-code = false
[[rule]]
when = { style = "manual", cuda = "12.8" }
package.bundle = ["libcudart.so.12"]
package.exclude = ["libnvfatbin*"]
[[rule]]
when = { style = "manual", cuda = "13.0" }
package.exclude = ["libnvfatbin*"]
package.requires = ["nvidia-nvfatbin>=13", "nvidia-cuda-runtime==13.0.*"]
"""


def test_wheel_loads_cuda_libraries_from_nvidia_wheels(
    project_with_toolchains, toolchains, tmp_path
):
    project_with_toolchains.write_setuptools_project(
        SOURCE, extension='libraries=["cudart", "nvfatbin"]'
    )
    variants = project_with_toolchains.write_config(CONFIGURATION).run_build()

    def describe_wheel(variant_suffix):
        variant = variants[f"cp312-{variant_suffix}"]
        binaries = artifact.read_artifact(variant.wheel).binaries
        (module,) = (binary for binary in binaries if binary.kind == "extension")
        bundled_names = [
            binary.name.partition("-")[0] for binary in binaries if binary is not module
        ]
        return wheel_file.read_wheel_requirements(variant.wheel), set(module.rpaths), bundled_names

    assert describe_wheel("cu128-default") == (
        ["nvidia-cuda-runtime-cu12>=12.8,<13", "nvidia-nvfatbin-cu12>=12.8,<13"],
        {"$ORIGIN/nvidia/cuda_runtime/lib", "$ORIGIN/nvidia/nvfatbin/lib"},
        [],
    )
    assert describe_wheel("cu130-default") == (
        ["nvidia-cuda-runtime>=13.0,<14", "nvidia-nvfatbin>=13.0,<14"],
        {"$ORIGIN/nvidia/cu13/lib"},
        [],
    )
    assert describe_wheel("cu128-manual") == (
        [],
        {"$ORIGIN/tiny.libs", "$ORIGIN/nvidia/nvfatbin/lib"},
        ["libcudart", "libcudart.so.12"],  # The second forwards to the first, for dlopen.
    )
    assert describe_wheel("cu130-manual")[0] == [
        "nvidia-nvfatbin>=13",
        "nvidia-cuda-runtime==13.0.*",
    ]

    python = (
        EnvironmentManager(Cache.from_environment()).install_prefix(
            requests.get_interpreter_request("3.12", "x86_64")
        )
        / "bin/python3"
    )
    script = "import tiny; print(tiny.answer(), open('/proc/self/maps').read())"
    for variant_suffix, expected in {"cu128-default": "1212", "cu130-manual": "1313"}.items():
        install_command = [find_uv_bin(), "pip", "install", "--system-certs", "--python", python]
        install_command += ["--cache-dir", toolchains / "downloads/uv", "--link-mode=copy"]
        install_command += [
            "--target",
            tmp_path / variant_suffix,
            variants[f"cp312-{variant_suffix}"].wheel,
        ]
        subprocess.run(install_command, check=True)
        output = subprocess.check_output(
            [python, "-Bc", script], cwd=tmp_path / variant_suffix, env={}
        )
        assert output.decode().split()[0] == expected
        assert f"{tmp_path / variant_suffix}/nvidia/" in output.decode()


@pytest.mark.parametrize(
    ("version", "precision", "expected"),
    [
        ((12, 8, 4, 1), 2, ">=12.8,<13"),
        ((10, 3, 9, 90), 3, ">=10.3.9,<11"),
        ((0, 7, 1), 2, ">=0.7,<0.8"),
        ((9,), 2, ">=9,<10"),
        ((0,), 2, ""),
    ],
)
def test_version_specifier(version, precision, expected):
    assert nvidia_wheels.format_specifier(version, precision) == expected
