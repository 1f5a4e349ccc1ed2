"""`build --local` on a machine with no GPU. test_how_tos.py has one with a GPU."""

import subprocess
import sys

import pytest
from support import nvml, releases


@pytest.fixture
def no_gpu_env(toolchains, tmp_path):
    """The environment variables of a host with no GPU and an active virtual environment."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return nvml.create_mock_gpu_env(tmp_path, gpu_count=0) | {"VIRTUAL_ENV": str(tmp_path / "venv")}


def test_local_build_reports_missing_gpu(project_with_toolchains, no_gpu_env):
    result = project_with_toolchains.write_setuptools_project().run_command(
        "build", "--local", env=no_gpu_env
    )
    assert result.returncode == 0, result.stderr
    assert "no NVIDIA GPU was found, so this builds for the CPU" in result.stderr


def test_local_build_preserves_existing_release(project_with_toolchains, no_gpu_env):
    project_with_toolchains.write_setuptools_project()
    output_directory = project_with_toolchains.directory / "dist"
    for _ in range(2):
        assert (
            project_with_toolchains.build_single_variant("--local", env=no_gpu_env).wheel.parent
            == output_directory
        )

    project_with_toolchains.write_config()
    releases.write_fake_release(project_with_toolchains.directory, output_directory)
    release_files = releases.snapshot_directory(output_directory)
    assert (
        project_with_toolchains.build_single_variant("--local", env=no_gpu_env).wheel.parent
        == output_directory / "local"
    )
    project_with_toolchains.run_build(
        "--local", "--set=build.before=exit 1", env=no_gpu_env, status=1
    )
    assert release_files.items() <= releases.snapshot_directory(output_directory).items()


def test_invalid_rule_condition_is_reported(project):
    project.write_config('rule = [{ when.cuda = ">=abc", build.type = "debug" }]')
    result = project.run_command("build", "--local", "--gpu-archs", "9.0")
    assert (result.returncode, "Write a range as" in result.stderr) == (2, True)


def test_local_build_uses_installed_torch(project_with_toolchains, no_gpu_env, tmp_path):
    project_with_toolchains.write_setuptools_project("int answer(void) { return 1; }\n")
    project_with_toolchains.write_files(
        {"setup.py": "import torch" + (project_with_toolchains.directory / "setup.py").read_text()}
    )
    assert (
        "Install torch in that environment"
        in project_with_toolchains.run_command("build", "--local", env=no_gpu_env).stderr
    )

    torch_directory = next(tmp_path.glob("venv/lib/*/site-packages")) / "torch"
    torch_directory.mkdir()
    (torch_directory / "__init__.py").write_text("def compiled_with_cxx11_abi(): return False")
    (torch_directory / "version.py").write_text("__version__ = '9.1.0.dev1+cpu'\n")
    variant = project_with_toolchains.build_single_variant("--local", env=no_gpu_env)
    assert variant["id"].endswith("-cpu-torch9.1-precxx11")
    assert not any(pin.startswith("torch") for pin in variant.manifest["build_requirements"])


@pytest.mark.parametrize(
    ("settings", "arguments", "expected"),
    [
        ("", [], "cuda-12.6"),
        ("", ["--gpu-archs=12.0"], "cuda-12.8"),
        ('toolchain.compiler = "gcc-14"', [], "cuda-12.8"),
    ],
)
def test_miscompiling_toolkit_selected_only_if_required(
    project_with_toolchains, tmp_path, settings, arguments, expected
):
    project_with_toolchains.write_setuptools_project().write_config(
        f'matrix.accel = ["cuda-12.8"]\n{settings}'
    )
    # No variant matches, so the run ends before it installs the toolkit.
    arguments = ["--local", "--python", sys.executable, "--only=none", *arguments]
    result = project_with_toolchains.run_command(
        "build", *arguments, env=nvml.create_mock_gpu_env(tmp_path, gpu_count=1, cuda_version=12080)
    )
    assert f"accel {expected}\n" in result.stderr
