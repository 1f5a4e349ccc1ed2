"""Select the variant that builds the sdist, from the whole matrix, independently of sharding."""

from collections.abc import Sequence

from msgspec import structs

from manybuild.config.ci import to_string_tuple
from manybuild.config.model import Config
from manybuild.errors import UsageError
from manybuild.plan.recipe import Recipe
from manybuild.plan.resolve import Variant
from manybuild.plan.shards import group_variants


def assign_sdists(variants: Sequence[Variant], config: Config, name: str | None) -> list[Variant]:
    """Return `variants` with the `sdist` output on one variant per package name and version.

    `name` is the name that the project declares.
    """
    sdist_variants = [variant for variant in variants if variant.recipe.has_sdist]
    if not sdist_variants:
        return list(variants)
    candidates = [variant for variant in sdist_variants if variant.recipe.build.backend == "pep517"]
    if not candidates:
        raise UsageError(
            f"an sdist requires the pep517 backend, not {sdist_variants[0].recipe.build.backend}",
            config.format_setting("package.outputs"),
            "Remove sdist from package.outputs.",
        )
    recipes = {variant.recipe.id: variant.recipe for variant in variants}
    recipes |= {v.recipe.id: _replace_sdist(v.recipe, is_included=False) for v in sdist_variants}
    for group in group_variants(
        candidates, lambda v: (v.recipe.package.name or name, v.recipe.package.version)
    ):
        # `publish --only` uploads the sdist only together with the variant that built it.
        pypi_variants = [v for v in group if "pypi" in to_string_tuple(v.ci.publish)]
        preferred = min((recipes[v.recipe.id] for v in pypi_variants or group), key=_get_preference)
        # The oldest Python of a wheel reuse group always builds; the others may reuse its wheel.
        reuse_key = preferred.compute_wheel_reuse_key()
        members = (r for r in recipes.values() if r.label == preferred.label)
        builder = min(
            (r for r in members if r.compute_wheel_reuse_key() == reuse_key), key=_get_preference
        )
        recipes[builder.id] = _replace_sdist(builder, is_included=True)
    return [structs.replace(variant, recipe=recipes[variant.recipe.id]) for variant in variants]


def _get_preference(recipe: Recipe) -> tuple[object, ...]:
    """Return a sort key that is lowest for the `recipe` most similar to a user's `pip install`."""
    return (
        not recipe.is_portable,
        bool(recipe.label),  # PyPI rejects a local version.
        recipe.accelerator.is_gpu,
        recipe.axes.get("arch", "x86_64") != "x86_64",
        recipe.interpreter.reuse_sort_key,
    )


def _replace_sdist(recipe: Recipe, *, is_included: bool) -> Recipe:
    outputs = tuple(kind for kind in recipe.package.outputs if kind != "sdist")
    if not outputs and recipe.build.backend == "pep517":
        outputs = ("wheel",)
    package = structs.replace(
        recipe.package, outputs=(*outputs, "sdist") if is_included else outputs
    )
    return structs.replace(recipe, package=package)
