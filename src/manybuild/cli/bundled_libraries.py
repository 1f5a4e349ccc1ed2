"""The build summary's table of bundled libraries."""

from manybuild import api
from manybuild.cli.formatting import format_table
from manybuild.errors import format_truncated_list


def print_bundled_libraries(result: api.BuildResult) -> None:
    """Print one row for each library in the manifests of `result`, or nothing if there is none."""
    variants_by_library: dict[tuple[str, str, str], list[str]] = {}
    for variant in result.variants:
        for manifest in result.list_manifests(variant):
            for library in manifest.artifact.bundled:
                key = (library.name, library.package or "-", library.license or "-")
                variants_by_library.setdefault(key, []).append(variant.recipe.id)
    rows = [(*key, format_truncated_list(ids)) for key, ids in sorted(variants_by_library.items())]
    if rows:
        print("\n" + format_table([("bundled library", "package", "license", "variants"), *rows]))
