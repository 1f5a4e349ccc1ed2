"""Configure, build and install a CMake project with Ninja."""

import re

from manybuild.errors import create_diagnosed_error
from manybuild.project.metadata import ProjectMetadata
from manybuild.workspace import cmake_toolchain_file
from manybuild.workspace.build_output import INSTALL_PREFIX, BuildOutput
from manybuild.workspace.workspace import Workspace


class CMakeBackend:
    def __init__(self, workspace: Workspace, project: ProjectMetadata) -> None:
        self._workspace, self._project = workspace, project

    def get_build_env(self) -> dict[str, str]:
        # The build type of a preset or a cache file overrides this environment variable.
        defaults = {
            "CMAKE_BUILD_TYPE": "Release",
            "DESTDIR": str(self._workspace.directory / "stage"),
        }
        return defaults | self._workspace.get_build_env()

    def get_dynamic_requirements(self) -> list[str]:
        return []

    def configure_project(self) -> None:
        workspace, build, env = self._workspace, self._workspace.recipe.build, self.get_build_env()
        defaults = {"CMAKE_INSTALL_PREFIX": INSTALL_PREFIX, "CMAKE_INSTALL_LIBDIR": "lib"}
        if workspace.toolchain.compiler:  # A preset may specify a system compiler.
            defaults |= {"CMAKE_C_COMPILER": env["CC"], "CMAKE_CXX_COMPILER": env["CXX"]}
        command = ["cmake", "-S", ".", "-B", str(workspace.build_directory)]
        command += ["-G", "Ninja", "--no-warn-unused-cli"]
        command += ["--toolchain", env["CMAKE_TOOLCHAIN_FILE"]]
        command += [f"--preset={build.preset}"] if build.preset else []
        command += [f"-C{workspace.project_directory / file}" for file in build.cache_files]
        if build.cache_files:  # CMake's list of its inputs omits the files that cache files read.
            trace_file = workspace.directory / cmake_toolchain_file.TRACE_FILE
            command += ["--trace-expand", f"--trace-redirect={trace_file}"]
        defines = defaults | cmake_toolchain_file.get_cmake_defines(workspace.recipe)
        command += [f"-D{name}={value}" for name, value in defines.items()]
        workspace.run_command([*command, *build.args], "cmake", env)
        if not (
            workspace.recipe.package.version
            or self._read_project_property("VERSION")
            or self._project.version
        ):
            raise create_diagnosed_error(
                "version-missing",
                "CMake's project() declares no VERSION",
                'Set package.version = "1.0".',
            )

    def build_project(self) -> BuildOutput:
        workspace, env = self._workspace, self.get_build_env()
        targets = workspace.recipe.build.targets
        target_arguments = ["--target", *targets] if targets else []
        workspace.run_command(
            ["cmake", "--build", workspace.build_directory, *target_arguments], "the build", env
        )
        workspace.run_command(
            ["cmake", "--install", workspace.build_directory], "cmake --install", env
        )
        if not any(workspace.prefix.iterdir()):
            raise create_diagnosed_error(
                "nothing-installed",
                "the project's CMake files install nothing",
                "Add install() rules, or enable the existing ones with build.defines.",
            )
        return BuildOutput(
            workspace.prefix,
            self._read_project_property("NAME"),
            self._read_project_property("VERSION"),
        )

    def _read_project_property(self, property_name: str) -> str | None:
        cache_file = self._workspace.build_directory / "CMakeCache.txt"
        cache_text = cache_file.read_text(errors="replace")
        match = re.search(rf"^CMAKE_PROJECT_{property_name}:\w+=(.+)", cache_text, re.MULTILINE)
        return match[1] if match else None
