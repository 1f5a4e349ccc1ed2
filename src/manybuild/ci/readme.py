"""The content of the README's table: the variants and their install commands."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec import Struct
from packaging.utils import canonicalize_name

from manybuild.ci.scripts import OUTPUT_DIRECTORY
from manybuild.config.ci import to_string_tuple
from manybuild.errors import UsageError
from manybuild.index import layout
from manybuild.package import naming
from manybuild.plan import torch as torch_plan
from manybuild.plan.recipe import Recipe, TorchBuild
from manybuild.plan.resolve import Variant
from manybuild.plan.shards import group_variants
from manybuild.publish import pypi_rules
lazy from manybuild.package import conda

VERSION_PLACEHOLDER = "VERSION"
_PIP_INSTALL = ("pip", "install")


class InstallRow(Struct, frozen=True, kw_only=True):
    """Variants with one install command: the installer selects the Python and architecture."""

    axes: dict[str, str]
    arch: str
    pythons: list[str]
    gpu_archs: tuple[str, ...]
    commands: tuple[str, ...]
    archives_url: str | None  # The page that lists the archives.


def list_install_rows(variants: Sequence[Variant], project_name: str | None) -> list[InstallRow]:
    """Return the table rows for `variants`. `project_name` is the declared name, if any."""
    wheel_recipes = [
        variant.recipe for variant in variants if "wheel" in _get_output_kinds(variant)
    ]
    commands = {
        variant.recipe.id: tuple(_list_install_commands(variant, project_name, wheel_recipes))
        for variant in variants
    }

    def get_row_key(variant: Variant) -> tuple[object, ...]:
        recipe = variant.recipe
        return (
            recipe.label,
            recipe.arch,
            recipe.gpu_archs,
            commands[recipe.id],
            _get_archives_url(variant),
        )

    return [
        InstallRow(
            axes={
                axis: value
                for axis, value in first_variant.recipe.axes.items()
                if axis not in ("python", "arch")
            },
            arch=first_variant.recipe.arch,
            pythons=[v.recipe.python for v in (first_variant, *other_variants) if v.recipe.python],
            gpu_archs=first_variant.recipe.gpu_archs,
            commands=commands[first_variant.recipe.id],
            archives_url=_get_archives_url(first_variant),
        )
        for first_variant, *other_variants in group_variants(variants, get_row_key)
    ]


def _get_site_url(variant: Variant) -> str:
    return variant.ci.index_url.rstrip("/") or f"./{OUTPUT_DIRECTORY}"


def _get_output_kinds(variant: Variant) -> Sequence[str]:
    recipe = variant.recipe
    return recipe.package.outputs or ["wheel" if recipe.build.backend == "pep517" else "archive"]


def _get_archives_url(variant: Variant) -> str | None:
    return (
        f"{_get_site_url(variant)}/{layout.ARCHIVES_DIRECTORY}/"
        if "archive" in _get_output_kinds(variant)
        else None
    )


def _list_install_commands(
    variant: Variant, project_name: str | None, wheel_recipes: Sequence[Recipe]
) -> Iterator[str]:
    outputs = _get_output_kinds(variant)
    if "wheel" not in outputs and "conda" not in outputs:
        return
    if not (name := naming.get_base_name(project_name, variant.recipe)):
        raise UsageError(
            "the README table requires the package name, which is unknown before a build",
            "Set package.name.",
        )
    if "wheel" in outputs:
        siblings = [
            recipe for recipe in wheel_recipes if naming.get_base_name(project_name, recipe) == name
        ]
        yield " && ".join(map(shlex.join, _generate_pip_commands(variant, name, siblings)))
    if "conda" in outputs:
        yield " && ".join(map(shlex.join, _list_conda_commands(variant, name)))


def _generate_pip_commands(
    variant: Variant, base_name: str, siblings: Sequence[Recipe]
) -> Iterator[list[str]]:
    """Yield commands that install `variant` over any of `siblings`, with pip or `uv pip`.

    `siblings` are the recipes of all wheels whose name without a label is `base_name`.
    """
    recipe = variant.recipe
    name, version = naming.apply_label(base_name, VERSION_PLACEHOLDER, recipe)
    releases = {naming.apply_label(base_name, VERSION_PLACEHOLDER, other) for other in siblings}
    shares_name = any(other[0] == name and other[1] != version for other in releases)

    if recipe.torch and recipe.torch.index:
        yield [*_PIP_INSTALL, recipe.torch.requirement, *_get_torch_source(recipe.torch)]
    # Distributions with a suffix install the same files, and installers do not detect the conflict.
    if len(names := {base_name, *(other_name for other_name, _ in releases)}) > 1:
        yield ["pip", "uninstall", "-y", *sorted(names)]

    # An installed wheel of any label satisfies `name`, so only a reinstall replaces it. Without
    # dependencies one index suffices: given two, pip would prefer a newer version on PyPI.
    reinstall = [*_PIP_INSTALL, "--force-reinstall", "--no-deps"]
    targets = to_string_tuple(variant.ci.publish)
    if "pypi" in targets:
        if shares_name:
            yield [*reinstall, name]
    elif variant.ci.index_url and targets and all(map(pypi_rules.is_index_server, targets)):
        # A server has one index for all labels. Unlike `==1.0`, `===1.0` excludes `1.0+cu128`.
        operator = "==" if "+" in version else "==="
        requirement = name + operator + version if shares_name or "+" in version else name
        yield [*reinstall, *_get_index_options(variant, "simple", name), requirement]
    else:
        index = layout.get_pip_index_path(recipe.label, recipe.package.naming)
        yield [*reinstall, *_get_index_options(variant, index, name), name]

    torch_pins = [torch_plan.format_exact_requirement(recipe.torch)] if recipe.torch else []
    yield [*_PIP_INSTALL, name, *torch_pins]


def _get_torch_source(torch: TorchBuild) -> list[str]:
    if "://" not in torch.index:
        return ["--find-links", torch.index]
    # PyTorch's index contains all of torch's dependencies. Another index may contain only torch.
    is_complete = torch.index.startswith(torch_plan.PYTORCH_INDEX)
    return ["--index-url" if is_complete else "--extra-index-url", torch.index]


def _get_index_options(variant: Variant, index: str, name: str) -> list[str]:
    location = f"{_get_site_url(variant)}/{index}/"
    if "://" in location:
        return ["--index-url", location]
    # pip 26 crashes on a relative path in --index-url.
    return ["--no-index", "--find-links", f"{location}{canonicalize_name(name)}/index.html"]


def _list_conda_commands(variant: Variant, name: str) -> Iterator[list[str]]:
    recipe = variant.recipe
    name = naming.normalize_conda_name(name, is_wheel=recipe.build.backend == "pep517")
    build_string = naming.format_conda_build_string(
        "py*" if recipe.python else "", recipe, conda.compute_build_number(recipe)
    )
    channels = [
        "-c",
        f"{_get_site_url(variant)}/{layout.CONDA_CHANNEL_DIRECTORY}",
        "-c",
        "conda-forge",
    ]
    yield ["conda", "install", *channels, f"{name}=*={build_string}"]
