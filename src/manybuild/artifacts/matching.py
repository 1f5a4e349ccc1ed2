"""Decide whether a manifest matches a recipe, and record the sources that it was built from."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import structs, to_builtins

from manybuild.artifacts.manifest import Manifest, SourceRecord
from manybuild.plan.recipe import Recipe
from manybuild.project.snapshot import Sources
from manybuild.util.files import hash_value

MAX_RECORDED_FILES = 100


def hash_variables(variables: Mapping[str, object]) -> dict[str, str]:
    return {name: f"sha256:{hash_value(str(value))}" for name, value in variables.items()}


def get_recorded_fingerprint(recipe: Recipe) -> str:
    """Return the hash of `recipe` that `matches_recipe` can verify without `passed_env` values."""
    return structs.replace(
        recipe, passed_env=hash_variables(recipe.passed_env)
    ).compute_fingerprint()


def create_recipe_record(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` in its manifest form. Environment values may be secrets, so are hashed."""
    record: dict[str, Any] = to_builtins(recipe)
    record["passed_env"] = hash_variables(recipe.passed_env)
    record["build"]["env"] = hash_variables(recipe.build.env)
    return record


def matches_recipe(manifest: Manifest, recipe: Recipe) -> bool:
    """Return whether the artifact of `manifest` was built for the variant and settings of `recipe`.

    The values that the build host or `build --nightly` determines are taken from the manifest: the
    architecture unless it is an axis, cross-compilation, the values of `build.pass-env`, and a
    nightly version. The identity hash includes these values for a variant that is built on this
    host.
    """
    recorded_recipe = manifest.recipe
    is_nightly = recipe.package.nightly or recorded_recipe.get("package", {}).get("nightly", False)
    expected = structs.replace(
        recipe,
        arch=recipe.arch if "arch" in recipe.axes else recorded_recipe.get("arch", recipe.arch),
        cross=recorded_recipe.get("cross", False),
        passed_env=recorded_recipe.get("passed_env", {}),
        package=structs.replace(recipe.package, nightly=is_nightly),
    )
    return manifest.variants.get(recipe.id) == expected.compute_fingerprint()


def create_source_record(sources: Sources) -> SourceRecord:
    head, modified_files = sources.head, sources.modified_files
    return SourceRecord(
        sha256=sources.digest,
        commit=head.commit if head else None,
        dirty=bool(modified_files),
        tags=head.tags if head else None,
        modified_files=[escape_file_name(name) for name in modified_files[:MAX_RECORDED_FILES]],
        modified_count=len(modified_files),
    )


def escape_file_name(name: str) -> str:
    """Escape the bytes of `name` that are not UTF-8, which JSON cannot represent."""
    return os.fsencode(name).decode(errors="backslashreplace")
