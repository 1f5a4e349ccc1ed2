"""The versions of nvcc that are known to generate incorrect code."""

import tomllib
from functools import cache
from pathlib import Path

import msgspec

from manybuild.compat.release_database import parse_version
from manybuild.config.table import ConfigTable
from manybuild.plan.recipe import Recipe


class Miscompilation(ConfigTable, frozen=True):
    introduced: str
    fixed: str
    trigger: str
    reference: str
    source: str


@cache
def _load_miscompilations() -> list[Miscompilation]:
    text = (Path(__file__).parent / "data/miscompilations.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text)["nvcc"], list[Miscompilation])


def list_warnings(nvcc_version: str) -> list[str]:
    """Return one warning per bug of `nvcc_version`. A release such as 13.2 includes its updates."""
    return [
        f"nvcc {nvcc_version} can miscompile {defect.trigger} ({defect.reference}: "
        f"introduced in {defect.introduced}, fixed in {defect.fixed})"
        for defect in _load_miscompilations()
        if parse_version(defect.introduced)
        <= parse_version(nvcc_version)
        < parse_version(defect.fixed)
    ]


def has_known_miscompilation(nvcc_version: str) -> bool:
    return bool(list_warnings(nvcc_version))


def list_recipe_warnings(recipe: Recipe, nvcc_version: str | None = None) -> list[str]:
    """Return the nvcc warnings for `recipe`. `nvcc_version` is the resolved version, if known."""
    if not recipe.cuda or not recipe.verify.gpu_code:
        return []
    return list_warnings(nvcc_version or recipe.cuda)
