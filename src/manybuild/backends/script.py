"""Run `build.command`, which installs into $MANYBUILD_PREFIX or creates a wheel."""

from pathlib import Path

from manybuild.errors import create_diagnosed_error
from manybuild.project.metadata import ProjectMetadata
from manybuild.workspace import cmake_toolchain_file
from manybuild.workspace.build_output import BuildOutput
from manybuild.workspace.workspace import Workspace


class ScriptBackend:
    def __init__(self, workspace: Workspace, project: ProjectMetadata) -> None:
        self._workspace = workspace

    def get_build_env(self) -> dict[str, str]:
        workspace = self._workspace
        env = {"MAKEFLAGS": f"-j{workspace.parallelism}"}
        if compiler := workspace.toolchain.compiler:
            # gcc-ar loads the LTO plugin, without which it cannot index LTO objects.
            has_gcc_ar = compiler.family == "gcc" and "gcc-ar" in compiler.binutils
            env["AR"] = "gcc-ar" if has_gcc_ar else "ar"
        env |= workspace.get_build_env()
        return cmake_toolchain_file.add_cmake_args(
            env, cmake_toolchain_file.format_define_options(workspace.recipe)
        )

    def get_dynamic_requirements(self) -> list[str]:
        return []

    def configure_project(self) -> None:
        pass

    def build_project(self) -> BuildOutput:
        workspace = self._workspace
        existing_wheels = self._find_wheels()
        workspace.run_command(
            ["/bin/sh", "-ec", workspace.recipe.build.command],
            "build.command",
            self.get_build_env(),
        )
        cmake_toolchain_file.require_cmake_run(
            workspace.directory, workspace.recipe, "build.command"
        )
        # Tools leave copies of a wheel in their build directories. The shallowest copy is used.
        wheels = {
            path.name: path
            for path in sorted(self._find_wheels() - existing_wheels, key=_get_negative_depth)
        }
        if len(wheels) > 1:
            raise create_diagnosed_error(
                "several-wheels",
                f"build.command produced multiple wheels: {', '.join(wheels)}",
                "Build only one wheel, or move the wheel to package into $MANYBUILD_PREFIX.",
            )
        if not wheels and not any(workspace.prefix.iterdir()):
            raise create_diagnosed_error(
                "nothing-installed",
                "build.command produced no wheel and installed nothing into $MANYBUILD_PREFIX",
                'Install into that directory, for example: make install PREFIX="$MANYBUILD_PREFIX"',
            )
        return BuildOutput(next(iter(wheels.values()), workspace.prefix))

    def _find_wheels(self) -> set[Path]:
        workspace = self._workspace
        return set(workspace.prefix.glob("*.whl")) or set(workspace.source_directory.rglob("*.whl"))


def _get_negative_depth(path: Path) -> int:
    return -len(path.parts)
