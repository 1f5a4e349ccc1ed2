"""Compute the name and version of an artifact."""

import re
import time

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.errors import create_diagnosed_error
from manybuild.plan.recipe import Recipe

ARTIFACT_SUFFIXES = (".whl", ".conda", ".tar.gz")
DEBUG_SUFFIX = ".debug.tar.gz"


def get_artifact_kind(filename: str) -> ArtifactKind:
    """Return the `package.outputs` value that corresponds to `filename`."""
    if re.fullmatch(r"\w+-\d[\w.+!]*\.tar\.gz", filename):  # An archive's name also has a platform.
        return ArtifactKind.SDIST
    return ArtifactKind.from_extension(filename)


def try_parse_version(version: str | None) -> Version | None:
    try:
        return Version(version or "")
    except InvalidVersion:
        return None


def get_base_name(project_name: str | None, recipe: Recipe) -> str:
    """Return the package name without a label: `package.name`, or else `project_name`."""
    return re.sub(r"[^A-Za-z0-9._]+", "-", recipe.package.name or project_name or "").strip("-._")


def resolve_name_and_version(
    name: str | None, version: str | None, recipe: Recipe, nightly_timestamp: int
) -> tuple[str, str]:
    """Return `name` and `version` with the package settings of `recipe` applied.

    `nightly_timestamp` determines the date of a nightly version.
    """
    package = recipe.package
    name = get_base_name(name, recipe)
    version_text = package.version or version
    if not (parsed_version := try_parse_version(version_text)):
        message = (
            f"the version {version_text} is not a valid PEP 440 version"
            if version_text
            else "the project declares no version"
        )
        raise create_diagnosed_error("version-missing", message, 'Set package.version = "1.0".')
    if not package.nightly:
        return name, str(parsed_version)
    public_version = re.sub(r"\.dev\d+$", "", parsed_version.public) + time.strftime(
        ".dev%Y%m%d", time.gmtime(nightly_timestamp)
    )
    local_suffix = f"+{parsed_version.local}" if parsed_version.local else ""
    return name, public_version + local_suffix


def apply_label(name: str, version: str, recipe: Recipe) -> tuple[str, str]:
    if not recipe.label:
        return name, version
    if recipe.package.naming == "suffix":
        return f"{name}-{recipe.label.replace('.', '-')}", version
    return name, f"{version}{'.' if '+' in version else '+'}{recipe.label}"


def rename_requirement(requirement: str, old_name: str, new_name: str) -> str:
    """Return `requirement` with the package name `old_name` replaced by `new_name`."""
    match = re.match(r"\s*([\w.-]+)", requirement)
    if match and canonicalize_name(match[1]) == canonicalize_name(old_name):
        return new_name + requirement[match.end() :]
    return requirement


def normalize_conda_name(name: str, *, is_wheel: bool) -> str:
    return re.sub(r"[_.]", "-", name.lower()) if is_wheel else name.lower()


def format_conda_build_string(python: str, recipe: Recipe, build_number: int) -> str:
    # A conda file name has no architecture, and output directories must be mergeable.
    arch = "" if recipe.arch == "x86_64" else recipe.arch
    return "_".join(filter(None, [python, recipe.label, arch, str(build_number)]))


def format_torch_requirement(recipe: Recipe) -> str:
    """Return the torch requirement without a local version, which only torch's index serves."""
    assert recipe.torch
    specifier = recipe.package.torch_requires.removeprefix("torch")
    return "torch" + (specifier or f"=={recipe.torch.version}")
