"""Evaluate the environment markers of a package's requirements."""

from packaging.requirements import Requirement

from manybuild.compat.python_version import PythonVersion
from manybuild.plan.recipe import Recipe


def is_requirement_active(
    requirement: Requirement, recipe: Recipe, python: str | None = None
) -> bool:
    """Return whether `requirement` applies to `recipe` without extras.

    `python` defaults to the recipe's interpreter version.
    """
    version = PythonVersion.parse(python or recipe.interpreter_version).release
    environment = {
        "python_version": version,
        "python_full_version": f"{version}.99",
        "implementation_version": f"{version}.99",
        **recipe.platform.marker_environment,
        "extra": "",
    }
    return not requirement.marker or requirement.marker.evaluate(environment)
