"""Populate /opt/manybuild in one stage of an image build: `manybuild container install`."""

import os
import platform
import shutil
import ssl
from importlib import metadata
from pathlib import Path

import msgspec
from msgspec import structs

import manybuild
from manybuild.artifacts import manifest
from manybuild.cache.directory import Cache
from manybuild.config.checks import TestSettings
from manybuild.errors import ManybuildError, UsageError
from manybuild.images.build_context import (
    CACHE_DIRECTORY,
    ENV_DIRECTORY,
    INSTALL_ROOT,
    TOOL_DIRECTORY,
)
from manybuild.images.steps import ArtifactStep, Step, ToolchainStep, ToolStep
from manybuild.package.naming import DEBUG_SUFFIX
from manybuild.plan.recipe import Recipe
from manybuild.testing import install
from manybuild.toolchain import cxx_runtime, interpreter, network, requests
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.lockfile import read_lockfile
from manybuild.toolchain.requests import PythonRequest
from manybuild.util.files import hash_file, remove_tree, write_script

_ARTIFACT_SUFFIXES = {"wheel": ".whl", "conda": ".conda", "archive": ".tar.gz"}


def _install_manybuild(cache: Cache) -> None:
    environments = EnvironmentManager(cache)
    # Pin every installed distribution, which includes the dependencies of extras.
    installed_versions = {
        distribution.name: distribution.version for distribution in metadata.distributions()
    }
    pins = (
        f"{name}=={installed_versions[name]}"
        for name in installed_versions.keys() - {"manybuild", "pip", "setuptools"}
    )
    venv = environments.install_environment(
        PythonRequest(
            python=manybuild.DEFAULT_PYTHON_VERSION,
            arch=platform.machine(),
            requires=tuple(sorted(pins)),
        )
    )
    package_directory = interpreter.find_site_packages(venv) / "manybuild"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(manybuild.__file__).parent, package_directory, ignore=ignore)
    for directory in ("bin", "fallback"):
        (cache.root / directory).mkdir()
    (cache.root / "fallback/git").symlink_to(
        environments.install_prefix(requests.get_git_request()) / "bin/git"
    )
    ca_bundle = network.find_ca_bundle() or ssl.get_default_verify_paths().cafile
    shutil.copyfile(ca_bundle, cache.root / "fallback/certificates.pem")
    launch_command = f'exec {venv}/bin/python -I -m manybuild container run -- "$@"'
    write_script(cache.root / "bin/manybuild", launch_command)


def _install_toolchain_part(step: ToolchainStep, cache: Cache) -> None:
    os.umask(0)  # The owner of the mounted project will write to this cache.
    cache.objects_directory.mkdir(parents=True)
    os.chmod(INSTALL_ROOT, 0o755)
    lockfile = read_lockfile(Path(step.lock)) if step.lock else None
    environments = EnvironmentManager(cache, lockfile)
    if (environments.install_prefix(step.conda) / "x86_64-conda-linux-gnu/sysroot").is_dir():
        # For offline tests.
        cxx_runtime.install_cxx_runtime(environments, "x86_64", step.conda.glibc)
    if python_request := step.python:
        # The lock file also contains environments with the backend's dynamic requirements.
        for request in {python_request, *(lockfile.python if lockfile else ())}:
            is_same_target = (
                structs.replace(request, requires=python_request.requires) == python_request
            )
            if is_same_target and set(request.requires) >= set(python_request.requires):
                environments.install_environment(request)


def _install_artifact(step: ArtifactStep, cache: Cache) -> None:
    artifact_manifest = _find_manifest(step)
    path = Path(step.directory, artifact_manifest.artifact.file)
    if not path.is_file() or hash_file(path) != artifact_manifest.artifact.sha256:
        raise ManybuildError(f"{path.name} is not the file that was verified", "Rebuild it.")
    try:
        built_recipe = msgspec.convert(artifact_manifest.recipe, Recipe)
    except msgspec.ValidationError as error:
        message = (
            f"{path.name} was built by another manybuild version ({artifact_manifest.manybuild})"
        )
        fix = "Set ci.install to the manybuild version that built it."
        raise UsageError(message, str(error), fix) from None
    if built_recipe.arch != platform.machine():
        raise UsageError(f"{path.name} is not for {platform.machine()}", "Pass --platform.")
    # Install pip, for images that are derived from this one.
    test_settings = TestSettings(requires=("pip",) if path.suffix == ".whl" else ())
    recipe = structs.replace(built_recipe, python=step.python, cross=False, test=test_settings)
    extract_directory = cache.root / "unpacked"
    target = extract_directory if path.suffix == ".gz" else Path(ENV_DIRECTORY)
    install.install_artifact(path, target, recipe, EnvironmentManager(cache)).rename(ENV_DIRECTORY)
    for temp_directory in (
        extract_directory,
        cache.root / "packages",
        cache.root / "locks",
        cache.solutions_directory,
    ):
        remove_tree(temp_directory)


def _find_manifest(step: ArtifactStep) -> manifest.Manifest:
    candidates = [
        candidate
        for candidate in manifest.read_manifests(Path(step.directory))
        if step.project in (None, candidate.project) and step.variant in candidate.variants
        if not candidate.artifact.file.endswith(DEBUG_SUFFIX)
        # Each conda package of a build may be for some of its Pythons only.
        if not candidate.artifact.file.endswith(".conda")
        or any((test.variant, test.name) == (step.variant, "install") for test in candidate.tests)
    ]
    for kind in step.outputs[:1] or ("wheel", "archive"):
        match [
            candidate
            for candidate in candidates
            if candidate.artifact.file.endswith(_ARTIFACT_SUFFIXES[kind])
        ]:
            case [single_match]:
                return single_match
            case [_, *_] as matches:
                raise UsageError(
                    f"the output directory has several artifacts of {step.variant}",
                    *(candidate.artifact.file for candidate in matches),
                    "Remove all but one, with their manifests.",
                )
    raise UsageError(
        f"the output directory has no verified artifact of {step.variant}",
        "Build the variant first, and check that .dockerignore does not exclude its artifact.",
    )


def run_step(step: Step) -> None:
    match step:
        case ToolStep():
            _install_manybuild(cache := Cache(Path(TOOL_DIRECTORY)))
        case ToolchainStep():
            _install_toolchain_part(step, cache := Cache(Path(CACHE_DIRECTORY)))
        case ArtifactStep():
            _install_artifact(step, cache := Cache(Path(INSTALL_ROOT)))
    remove_tree(cache.downloads_directory)
