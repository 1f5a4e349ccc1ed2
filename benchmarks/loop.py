"""The serial loop: for each Python, `uv build`, `auditwheel repair`, install and check.

It uses manybuild's compiler, Pythons and flags, called directly.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from manybuild.compat import gpu_archs
from manybuild.plan.recipe import Recipe
from manybuild.project.metadata import ProjectMetadata
from manybuild.toolchain import cuda, interpreter, network, requests
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.provision import provision_toolchain
from manybuild.toolchain.torch import InstalledTorch
from manybuild.util.files import write_script


class SerialLoop:
    def __init__(
        self,
        recipes: list[Recipe],
        project: ProjectMetadata,
        environments: EnvironmentManager,
        directory: Path,
        ccache: Path | None = None,
    ) -> None:
        self.recipes, self.environments, self.directory = recipes, environments, directory
        toolchain = provision_toolchain(recipes[0], environments)
        bin_directory = directory / "bin"
        bin_directory.mkdir(parents=True)
        for name, executable in toolchain.compiler.binutils.items():
            (bin_directory / name).symlink_to(executable)
        path_entries = [
            bin_directory,
            toolchain.tools_prefix / "bin",
            toolchain.host_tools_directory,
        ]
        self.env = network.get_uv_environment() | {
            "PATH": os.pathsep.join(map(str, path_entries)),
            "CC": "gcc",
            "CXX": "g++",
            "UV_CACHE_DIR": str(environments.cache.downloads_directory / "uv"),
            "AUDITWHEEL_LD_LIBRARY_PATH": os.pathsep.join(
                map(str, toolchain.list_library_directories())
            ),
        }
        if ccache:
            # ccache precedes the compilers on PATH, for any build system. Each Python builds at the
            # same path with the same flags, so every file that doesn't include Python's headers is
            # a cache hit.
            (ccache_bin_directory := directory / "ccache-bin").mkdir()
            for name in ("gcc", "g++", "cc", "c++"):
                (ccache_bin_directory / name).symlink_to(ccache)
            self.env |= {
                "PATH": f"{ccache_bin_directory}{os.pathsep}{self.env['PATH']}",
                "CCACHE_DIR": str(directory / "ccache"),
                "CCACHE_BASEDIR": str(directory),
                "CCACHE_NOHASHDIR": "1",
            }
        self.env |= {name: str(value) for name, value in recipes[0].build.env.items()}
        # Build isolation would install the newest torch, so these builds use an environment with
        # the variant's version.
        self.torch_environments = {
            recipe.id: environments.install_environment(
                requests.get_python_request(recipe, project.build_requires)
            )
            for recipe in recipes
            if recipe.torch
        }
        self.exclude_options: list[str] = []
        if toolchain.cuda:
            cuda.create_cuda_home(directory / "cuda", toolchain.cuda)
            (directory / "cuda/bin/nvcc").unlink()
            write_script(
                directory / "cuda/bin/nvcc", f'exec {toolchain.cuda.bin_directory}/nvcc "$@"'
            )
            self.env["CUDA_HOME"] = str(directory / "cuda")
            self.env["TORCH_CUDA_ARCH_LIST"] = gpu_archs.format_torch_archs(recipes[0].gpu_archs)
        if self.torch_environments:
            torch = InstalledTorch(
                interpreter.find_site_packages(self.torch_environments[recipes[0].id])
            )
            cuda.add_cuda_components(directory / "cuda", torch.list_cuda_components())
            self.env["NVCC_APPEND_FLAGS"] = f"-isystem {directory}/cuda/include"
            self.exclude_options = [f"--exclude={name}" for name in torch.list_libraries()]

    def _run_logged(self, *command: str | Path) -> None:
        with (self.directory / "loop.log").open("ab") as log:
            subprocess.run(
                command, cwd=self.directory, env=self.env, stdout=log, stderr=log, check=True
            )

    def build_all_wheels(self, source: Path, test_code: str) -> None:
        uv = find_uv_bin()
        work_directory = self.directory / "work"
        for recipe in self.recipes:
            python = self.environments.install_python(requests.get_python_request(recipe, ()))
            shutil.rmtree(work_directory, ignore_errors=True)
            shutil.copytree(source, work_directory / "src")
            python_options = ["--python", python]
            if venv := self.torch_environments.get(recipe.id):
                python_options = ["--python", venv / "bin/python", "--no-build-isolation"]
            self._run_logged(
                uv,
                "build",
                "--wheel",
                *python_options,
                "-o",
                work_directory / "built",
                work_directory / "src",
            )
            (raw_wheel,) = (work_directory / "built").glob("*.whl")
            repair_command = [sys.executable, "-m", "auditwheel", "repair", *self.exclude_options]
            self._run_logged(*repair_command, "-w", work_directory / "dist", raw_wheel)
            (wheel,) = (work_directory / "dist").glob("*.whl")
            torch_requirements = [recipe.torch.requirement] if recipe.torch else []
            self._run_logged(uv, "venv", "--python", python, work_directory / "venv")
            self._run_logged(
                uv,
                "pip",
                "install",
                "--python",
                work_directory / "venv",
                wheel,
                *torch_requirements,
            )
            self._run_logged(work_directory / "venv/bin/python", "-c", test_code)
