"""Executables and libraries from conda-forge that tests use to check manybuild's results."""

import asyncio
import json
import os
import shutil
import subprocess

from rattler.index import index_fs

from manybuild.cache.directory import Cache
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.requests import CondaRequest


def install_conda_packages(*specs):
    request = CondaRequest(part="test", platform="linux-64", glibc="2.28", specs=specs)
    return EnvironmentManager(Cache.from_environment()).install_prefix(request)


def get_cuobjdump_path():
    return install_conda_packages("cuda-cuobjdump", "cuda-version 13.0.*") / "bin/cuobjdump"


def run_micromamba(*arguments, root, env=None):
    executable = (
        shutil.which("micromamba") or install_conda_packages("micromamba") / "bin/micromamba"
    )
    settings = {"MAMBA_ROOT_PREFIX": str(root), "CONDA_PKGS_DIRS": f"{root}/pkgs"}
    environment = {**os.environ, **settings, **(env or {})}
    command = [executable, *map(str, arguments), "--yes", "--no-rc", "--json"]
    return json.loads(subprocess.check_output(command, env=environment))


def create_channel(directory, packages):
    """Index `packages` in `directory`, and return the options that add it before conda-forge."""
    (directory / "linux-64").mkdir(parents=True)
    for package in packages:
        shutil.copy(package, directory / "linux-64")
    asyncio.run(index_fs(directory, write_zst=False, write_shards=False))
    return ["--override-channels", "-c", directory.as_uri(), "-c", "conda-forge"]


def run_cmake_consumer(prefix_path, package, source, directory):
    """Build and run `source` against `package` with the system compiler. Return its exit code."""
    (directory := directory / f"consumer of {prefix_path.name}").mkdir()
    (directory / "main.cpp").write_text(source)
    (directory / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(consumer CXX)
        find_package({package} REQUIRED)
        add_executable(main main.cpp)
        target_link_libraries(main {package}::{package})
    """)
    cmake = install_conda_packages("cmake") / "bin/cmake"
    for arguments in ([f"-DCMAKE_PREFIX_PATH={prefix_path}", "."], ["--build", "."]):
        subprocess.run([cmake, *arguments], cwd=directory, check=True)
    return subprocess.run([directory / "main"]).returncode
