"""The interface between the pipeline and a build backend."""

from collections.abc import Callable
from typing import Protocol

from manybuild.backends import bazel, cmake, pep517, script
from manybuild.project.metadata import ProjectMetadata
from manybuild.workspace.build_output import BuildOutput
from manybuild.workspace.workspace import Workspace


class Backend(Protocol):
    def get_build_env(self) -> dict[str, str]:
        """Return the environment variables that the build runs with."""

    def get_dynamic_requirements(self) -> list[str]:
        """Return the Python build requirements that the backend reports at build time."""

    def configure_project(self) -> None:
        """Run the steps that precede compilation."""

    def build_project(self) -> BuildOutput: ...


_BACKENDS: dict[str | None, Callable[[Workspace, ProjectMetadata], Backend]] = {
    "pep517": pep517.Pep517Backend,
    "cmake": cmake.CMakeBackend,
    "bazel": bazel.BazelBackend,
    "script": script.ScriptBackend,
}


def create_backend(workspace: Workspace, project: ProjectMetadata) -> Backend:
    return _BACKENDS[workspace.recipe.build.backend](workspace, project)
