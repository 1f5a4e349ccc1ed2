"""The Python versions that a conda package supports, and the requirements that apply to them.

One wheel can have markers for many Python versions. Conditional dependencies (CEP 43) require a
repodata revision that older clients ignore, so each range of versions with equal requirements is
packaged separately.
"""

from collections.abc import Sequence
from itertools import groupby

from msgspec import Struct
from packaging.specifiers import SpecifierSet

from manybuild.compat.python_version import PythonVersion, parse_tag_minor
from manybuild.package import conda_depends
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.plan.recipe import Recipe

_MAX_MINOR_VERSION = 30  # Above every minor version that a marker compares with.


class PythonRange(Struct, frozen=True, kw_only=True):
    tag: str  # The start of the build string.
    depends: list[str]  # The Python specs and the translated requirements.
    pythons: list[str]  # The values of the python axis in this range.


def split_by_requirements(
    recipe: Recipe, wheel: UnpackedWheel | None, pythons: Sequence[str]
) -> list[PythonRange]:
    """Return one range of Python versions for each conda package to write.

    A range that contains none of `pythons` is omitted, because its package could not be tested.
    """
    requirements = wheel.get_headers("Requires-Dist") if wheel else recipe.package.requires
    if not wheel or not wheel.supports_multiple_pythons:
        interpreter = recipe.interpreter
        version = interpreter.release
        python_specs = [f"python {version}.*", f"python_abi {version}.* *_{interpreter.abi_tag}"]
        depends = conda_depends.translate_requirements(requirements, recipe)
        return [
            PythonRange(
                tag=interpreter.conda_tag if recipe.python else "",
                depends=python_specs + depends if wheel or recipe.python else depends,
                pythons=list(pythons),
            )
        ]
    allowed_versions = SpecifierSet(wheel.get_header("Requires-Python"))
    if (min_minor := parse_tag_minor(wheel.python_tag)) is not None:
        allowed_versions &= f">=3.{min_minor}"
    abi = "" if wheel.abi_tag == "none" else wheel.abi_tag.rpartition(".")[2]
    tested_minors = {PythonVersion.parse(python).minor for python in pythons}
    minors = [
        minor
        for minor in range(_MAX_MINOR_VERSION)
        if minor in tested_minors
        or f"3.{minor}.0" in allowed_versions
        or f"3.{minor}.99" in allowed_versions
    ]
    conditional_requirements = [
        requirement for requirement in requirements if "_version" in requirement
    ]
    ranges = []
    for _, group in groupby(
        minors,
        lambda minor: conda_depends.translate_requirements(
            conditional_requirements, recipe, f"3.{minor}"
        ),
    ):
        if tested_minors.isdisjoint(span := list(group)):
            continue
        specifiers, tag = allowed_versions, wheel.python_tag.replace("cp", "py").rpartition(".")[2]
        if span[0] != minors[0]:
            specifiers, tag = specifiers & f">=3.{span[0]}", f"py3{span[0]}"
        if span[-1] != minors[-1]:
            specifiers &= f"<3.{span[-1] + 1}.0a0"
        depends = [f"python {conda_depends.format_version_spec(specifiers)}".strip()]
        depends += ["python-gil"] if abi == "abi3" else []
        depends += conda_depends.translate_requirements(requirements, recipe, f"3.{span[0]}")
        pythons_in_range = [
            python for python in pythons if PythonVersion.parse(python).minor in span
        ]
        ranges.append(PythonRange(tag=tag + abi, depends=depends, pythons=pythons_in_range))
    return ranges
