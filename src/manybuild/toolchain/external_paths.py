"""The paths outside the checkout that a recipe is known to depend on before it is built."""

import glob
from collections.abc import Iterator

import msgspec

from manybuild.plan.recipe import Recipe
from manybuild.toolchain import provision
from manybuild.toolchain.external_files import find_paths


def list_declared_paths(recipe: Recipe) -> set[str]:
    """Return the paths in the settings of `recipe`, and a system toolchain's search directories."""
    paths: set[str] = set()
    if torch := recipe.torch:
        paths.update(find_paths(torch.index))
        if torch.installed:
            paths.add(f"{torch.installed}/torch")
    if recipe.toolchain.image:  # Any other path is in the image, which the image ID covers.
        return paths
    build = msgspec.structs.replace(recipe.build, remote_cache="")
    settings = (recipe.toolchain, build, recipe.package.contents, recipe.test, recipe.passed_env)
    for text in _list_strings(msgspec.to_builtins(settings)):
        for path in find_paths(text):
            paths.update([path, *glob.glob(path, recursive=True)])
    return paths | provision.list_system_directories(recipe)


def _list_strings(value: object) -> Iterator[str]:
    match value:
        case str():
            yield value
        case dict():
            yield from _list_strings(list(value.values()))
        case list() | tuple():
            for item in value:
                yield from _list_strings(item)
