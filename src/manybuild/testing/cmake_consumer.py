"""Build a small CMake project against the installed artifact, and run its tests."""

import os
import shlex
import tempfile
from pathlib import Path

from manybuild.compat import gpu_archs
from manybuild.errors import UsageError
from manybuild.testing.install import TestEnvironment
from manybuild.testing.sandbox import Sandbox
from manybuild.util import process
from manybuild.util.files import write_script
from manybuild.workspace import compiler_wrappers
from manybuild.workspace.workspace import Workspace


def run_cmake_consumer(name: str, sandbox: Sandbox, workspace: Workspace) -> None:
    """Configure, build and test the CMake project `name` against the installed artifact.

    Compiling a consumer requires the toolchain, so only the build's directories are unreadable.
    """
    test_environment, env = sandbox.test_environment, sandbox.env
    source = sandbox.project_directory / name
    if not (source / "CMakeLists.txt").is_file():
        raise UsageError(
            f"test.consumers lists {name}, which has no CMakeLists.txt",
            "Specify a directory, relative to the project root, that git does not ignore.",
        )
    consumer_directory = Path(tempfile.mkdtemp(prefix="consumer-", dir=test_environment.cwd.parent))
    tools_directory = workspace.toolchain.tools_prefix / "bin"
    build_directory = consumer_directory / "build"
    settings = _get_cmake_settings(test_environment, workspace, consumer_directory)
    options = ["-G", "Ninja", *(f"-D{key}={value}" for key, value in settings.items())]
    path_entries = [consumer_directory, tools_directory, env["PATH"]]
    # The consumer's executables link the sanitizer runtime, and CMake must not preload it.
    test_env = {variable: value for variable, value in env.items() if variable != "LD_PRELOAD"}
    build_env = test_env | {"PATH": os.pathsep.join(map(str, path_entries))}
    steps: list[tuple[list[str | Path], dict[str, str]]] = [
        ([tools_directory / "cmake", "-S", source, "-B", build_directory, *options], build_env),
        # One compile at a time, because these run outside the job pool.
        ([tools_directory / "cmake", "--build", build_directory, "--parallel", "1"], build_env),
        (
            [tools_directory / "ctest", "--test-dir", build_directory, "--output-on-failure"],
            test_env,
        ),
    ]
    for command, step_env in steps:
        description = f"{Path(command[0]).name} for the consumer {name}"
        process.run_logged(
            command, workspace.log, description, cwd=test_environment.cwd, env=step_env
        )


def _install_compilers(directory: Path, workspace: Workspace) -> None:
    """Populate `directory` with binutils, and with compilers that bypass the compile server."""
    assert workspace.toolchain.compiler
    commands = {
        name.removeprefix("bin/"): compiler
        for name, compiler in workspace.compilers.items()
        if name.startswith("bin/")
    }
    for name, executable in workspace.toolchain.compiler.binutils.items():
        if name not in commands:
            (directory / name).symlink_to(executable)
    for name, compiler in commands.items():
        command = [*compiler.command, *compiler.flags]
        if compiler.cxx11_abi is not None:
            command.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(compiler.cxx11_abi)}")
        write_script(directory / name, f'exec {shlex.join(command)} "$@"')


def _get_cmake_settings(
    test_environment: TestEnvironment, workspace: Workspace, directory: Path
) -> dict[str, str | Path]:
    """Return CMake variables for the variant's compilers and ABI, excluding its `build.defines`."""
    recipe, toolchain = workspace.recipe, workspace.toolchain
    torch_directory = workspace.torch and workspace.torch.site_packages / "torch"
    packages = (
        sorted(test_environment.site_packages.glob("*/")) if test_environment.site_packages else []
    )
    prefixes = [test_environment.prefix, test_environment.site_packages, *packages, torch_directory]
    settings: dict[str, str | Path] = {
        "CMAKE_PREFIX_PATH": ";".join(str(prefix) for prefix in prefixes if prefix),
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
    }
    assert toolchain.compiler
    _install_compilers(directory, workspace)
    for language, name in zip(
        ("C", "CXX"), compiler_wrappers.get_compiler_names(toolchain.compiler), strict=True
    ):
        settings[f"CMAKE_{language}_COMPILER"] = directory / name
    if toolchain.cuda:
        settings["CMAKE_CUDA_COMPILER"] = toolchain.cuda.bin_directory / "nvcc"
        settings["CMAKE_CUDA_HOST_COMPILER"] = settings["CMAKE_CXX_COMPILER"]
        settings["CMAKE_CUDA_ARCHITECTURES"] = gpu_archs.format_cmake_archs(recipe.gpu_archs)
        settings["CUDAToolkit_ROOT"] = toolchain.cuda.bin_directory.parent
    if test_environment.python:
        settings |= dict.fromkeys(
            ["Python_EXECUTABLE", "Python3_EXECUTABLE"], test_environment.python
        )
    if recipe.cross:
        settings["CMAKE_SYSTEM_NAME"] = "Linux"
        settings["CMAKE_SYSTEM_PROCESSOR"] = recipe.arch
        settings["CMAKE_CROSSCOMPILING_EMULATOR"] = ";".join(toolchain.emulator_command)
    return settings
