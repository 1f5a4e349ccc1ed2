"""Install an artifact as a user would, isolated from the sources and the toolchain."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct

from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.package import conda_depends, wheel_file
from manybuild.plan.recipe import Recipe
from manybuild.project.unpack import extract_archive
from manybuild.toolchain import copying, interpreter, requests, uv
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.uv_command import BuildTools
from manybuild.verify.context import ANY_SITE_PACKAGES, CheckContext
from manybuild.workspace import environment
from manybuild.workspace.workspace import Workspace
lazy from manybuild.toolchain import conda

TEST_DIRECTORY = "test"  # In the variant's directory.


class TestEnvironment(Struct, frozen=True, kw_only=True):
    recipe: Recipe
    requirements: list[str]  # A wheel's Requires-Dist.
    prefix: Path
    python: Path | None  # None for an artifact that is not a Python package.
    site_packages: Path | None
    cwd: Path  # An empty working directory.
    env: dict[str, str]

    def get_installed_path(self, context: CheckContext, member_path: str) -> Path:
        """Return the absolute install path of the artifact member `member_path`."""
        install_path = context.get_install_path(member_path)
        if self.site_packages and context.artifact.kind == ArtifactKind.WHEEL:
            return Path(os.path.normpath(self.site_packages / install_path))
        if self.site_packages and install_path.startswith(ANY_SITE_PACKAGES):
            return self.site_packages / install_path.removeprefix(ANY_SITE_PACKAGES)
        return self.prefix / install_path


def create_test_environment(
    artifact: Path, recipe: Recipe, workspace: Workspace
) -> TestEnvironment:
    """Install `artifact` in a new test environment.

    `recipe` is that of `workspace`, or of another Python version that the artifact supports.
    """
    directory = workspace.directory / TEST_DIRECTORY / f"{recipe.id}{artifact.suffix}"
    (directory / "cwd").mkdir(parents=True)
    environments = workspace.environments
    prefix = install_artifact(
        artifact, directory / "env", recipe, environments, workspace.get_build_tools
    )
    if environments.isolation:
        environments.isolation.add_test_environment(
            prefix, partial(uv.evict_corrupted_packages, environments.cache.downloads_directory)
        )
    else:
        copying.break_hard_links(prefix, include_large_files=False)
    python = recipe.platform.get_python_path(prefix)
    env = environment.get_test_env(
        workspace, recipe, [recipe.platform.get_scripts_directory(prefix)]
    )
    prefix_variables = {".whl": ["VIRTUAL_ENV"], ".conda": ["CONDA_PREFIX"]}.get(
        artifact.suffix, []
    )
    return TestEnvironment(
        recipe=recipe,
        requirements=wheel_file.read_wheel_requirements(artifact)
        if artifact.suffix == ".whl"
        else [],
        prefix=prefix,
        python=python if python.exists() else None,
        site_packages=interpreter.find_site_packages(prefix) if python.exists() else None,
        cwd=directory / "cwd",
        env=env | dict.fromkeys([*prefix_variables, "MANYBUILD_PREFIX"], str(prefix)),
    )


def install_artifact(
    artifact: Path,
    directory: Path,
    recipe: Recipe,
    environments: EnvironmentManager,
    get_tools: Callable[[], BuildTools] | None = None,
) -> Path:
    """Install `artifact` and `test.requires` into `directory`, and return the prefix.

    The prefix is `directory`, or an archive's top-level directory in it.
    `get_tools` provides the toolchain for a wheel's requirements that have no wheel.
    """
    if artifact.suffix == ".whl":
        return _install_wheel(artifact, directory, recipe, environments, get_tools)
    installer = {".conda": _install_conda_package, ".gz": _install_archive}[artifact.suffix]
    return installer(artifact, directory, recipe, environments)


def _install_wheel(
    wheel: Path,
    venv: Path,
    recipe: Recipe,
    environments: EnvironmentManager,
    get_tools: Callable[[], BuildTools] | None,
) -> Path:
    request = requests.get_python_request(
        recipe, [*wheel_file.read_wheel_requirements(wheel), *recipe.test.requires]
    )
    torch_site_packages = (
        Path(recipe.torch.installed) if recipe.torch and recipe.torch.installed else None
    )
    python, pins = environments.install_python(request), environments.solve_python_pins(request)
    create = partial(
        uv.create_venv,
        venv,
        python,
        request,
        pins,
        environments.cache.downloads_directory,
        torch_site_packages,
    )
    uv.run_with_lazy_tools(create, get_tools)
    uv.install_wheel(venv, wheel, environments.cache.downloads_directory)
    return venv


def _install_conda_package(
    package: Path, prefix: Path, recipe: Recipe, environments: EnvironmentManager
) -> Path:
    """Install `package`. Solving its dependencies also verifies that their names exist."""
    record = conda.read_package_record(package)
    specs = [spec for spec in record.depends if not spec.startswith("__")]
    specs += conda_depends.translate_requirements(recipe.test.requires, recipe)
    if any(spec.split()[0] == "python" for spec in specs) or recipe.test.requires:
        specs += requests.get_interpreter_request(recipe.interpreter_version, recipe.arch).specs
    request = requests.get_test_prefix_request(recipe, specs)
    conda.install_packages(
        request,
        environments.solve_conda_packages(request),
        prefix,
        environments.cache.downloads_directory,
        record,
    )
    if recipe.cross and recipe.platform.get_python_path(prefix).exists():
        interpreter.wrap_python_with_emulator(
            prefix, environments.install_prefix(requests.get_emulator_request())
        )
    return prefix


def _install_archive(
    archive: Path, directory: Path, recipe: Recipe, environments: EnvironmentManager
) -> Path:
    extract_archive(archive, directory)
    return next(directory.iterdir())
