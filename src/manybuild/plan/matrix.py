"""Expand the configured matrix into rows, and resolve each into a variant."""

import datetime
import itertools
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from manybuild.compat.release_database import ReleaseDatabase
from manybuild.config.model import Config
from manybuild.errors import UsageError, format_suggestion
from manybuild.plan import axes, rules
from manybuild.plan.resolve import SkippedVariant, Variant, needs_python_axis, resolve_variant
from manybuild.plan.row import HostInfo, PlanContext
from manybuild.plan.sdist import assign_sdists
from manybuild.project.metadata import ProjectMetadata

MAX_VARIANTS = 20_000

_Matrix = dict[str, list[str]]


class Plan(Struct, frozen=True):
    variants: list[Variant]
    skipped: list[SkippedVariant]

    def filter_by_id(self, globs: Sequence[str]) -> Plan:
        """Return the rows whose id matches any of `globs`, or all rows if `globs` is empty."""
        ids = [variant.recipe.id for variant in self.variants]
        for glob in globs:
            if not any(fnmatchcase(variant_id, glob) for variant_id in ids):
                reasons = [
                    f"{axes.format_variant_id(row.axes)} is skipped: {row.reason}"
                    for row in self.skipped
                    if fnmatchcase(axes.format_variant_id(row.axes), glob)
                ]
                fix = f"A glob matches a whole id. {format_suggestion(glob, ids[:40])}"
                raise UsageError(f"--only {glob} matches no variant", *reasons[:5] or [fix])

        def is_selected(variant_id: str) -> bool:
            return not globs or any(fnmatchcase(variant_id, glob) for glob in globs)

        return Plan(
            [variant for variant in self.variants if is_selected(variant.recipe.id)],
            [row for row in self.skipped if is_selected(axes.format_variant_id(row.axes))],
        )


def validate_matrices(
    config: Config, releases: ReleaseDatabase
) -> tuple[list[_Matrix], dict[str, dict[str, None]]]:
    """Validate the matrices and rules of `config`. Return the matrices and each axis's values."""
    matrices = [_normalize_matrix(matrix, config, releases) for matrix in config.matrices]
    values_by_axis: dict[str, dict[str, None]] = {}
    for matrix in matrices:
        for axis, axis_values in matrix.items():
            values_by_axis.setdefault(axis, {}).update(dict.fromkeys(axis_values))
    rules.validate_conditions(config, values_by_axis)
    _validate_defaults(config, values_by_axis, releases)
    return matrices, values_by_axis


def create_plan(
    config: Config,
    project: ProjectMetadata,
    *,
    host: HostInfo,
    today: datetime.date,
) -> Plan:
    releases = ReleaseDatabase(config)
    context = PlanContext(config=config, releases=releases, project=project, host=host)
    declared_matrices, values_by_axis = validate_matrices(config, releases)
    if config.row:
        declared_matrices = [{axis: [value] for axis, value in config.row.items()}]
        values_by_axis = {}
    rows = _expand_rows(declared_matrices, config)
    rows_without_python = [
        row for row in rows if "python" not in row and needs_python_axis(row, context)
    ]
    if rows_without_python:
        python_versions = _list_maintained_pythons(context, today)
        row_keys_to_expand = {tuple(row.items()) for row in rows_without_python}
        matrices = [
            {"python": python_versions} | single_row_matrix
            if tuple(row.items()) in row_keys_to_expand
            else single_row_matrix
            for row in rows
            for single_row_matrix in [{axis: [value] for axis, value in row.items()}]
        ]
        rows = _expand_rows(matrices, config)
    results = [resolve_variant(row, context) for row in rows]
    plan = Plan(
        assign_sdists([row for row in results if isinstance(row, Variant)], config, project.name),
        [row for row in results if isinstance(row, SkippedVariant)],
    )
    _check_all_values_used(plan, values_by_axis, config)
    _check_unique_names(plan, config)
    return plan


def _normalize_matrix(
    matrix: Mapping[str, Sequence[str]], config: Config, releases: ReleaseDatabase
) -> _Matrix:
    normalized_matrix = {}
    for axis, declared_values in matrix.items():
        axes.validate_axis_name(axis, config)
        normalized_matrix[axis] = list(
            dict.fromkeys(axes.normalize_axis_value(axis, value) for value in declared_values)
        )
        location = config.format_setting(f"matrix.{axis}", declared_values)
        for value in normalized_matrix[axis]:
            axes.validate_axis_value(axis, value, releases, location)
    return normalized_matrix


def _list_maintained_pythons(context: PlanContext, today: datetime.date) -> list[str]:
    versions = [
        version
        for version, release in context.releases.python.items()
        if release.released
        and release.released <= today <= (release.end_of_life or today)
        and context.project.supports_python(version)
    ]
    if not versions:
        raise UsageError(
            "the project supports no maintained CPython version",
            f"It requires Python {context.project.requires_python or 'of any version'}.",
            'List the Python versions: [matrix] python = ["3.10"].',
        )
    return versions


def _expand_rows(matrices: list[_Matrix], config: Config) -> list[dict[str, str]]:
    row_count = sum(math.prod(map(len, matrix.values())) for matrix in matrices)
    if row_count > MAX_VARIANTS:
        raise UsageError(
            f"the matrix has {row_count:,} rows, and the limit is {MAX_VARIANTS:,}",
            config.format_setting("matrix"),
            "Several smaller [[matrix]] tables can list only the required combinations.",
        )
    axis_order = axes.sort_axes(list(dict.fromkeys(axis for matrix in matrices for axis in matrix)))
    rows: dict[tuple[tuple[str, str], ...], None] = {}
    for matrix in matrices:
        columns = [
            [(axis, value) for value in matrix[axis]] for axis in axis_order if axis in matrix
        ]
        rows.update(dict.fromkeys(itertools.product(*columns)))
    return [dict(row) for row in rows]


def _validate_defaults(
    config: Config, values: Mapping[str, Mapping[str, None]], releases: ReleaseDatabase
) -> None:
    for layer in config.layers:
        default = layer.set.get("package.default")
        for axis, value in default.items() if isinstance(default, dict) else ():
            location = config.format_setting("package.default", default, layer.origin)
            if "{" in value:
                continue
            if axis in axes.BUILT_IN_AXES:
                axes.validate_axis_value(
                    axis, axes.normalize_axis_value(axis, value), releases, location
                )
            elif axis in values and value not in values[axis]:
                message = f"the default {axis}, {value}, is not in the matrix"
                raise UsageError(message, location, format_suggestion(value, values[axis]))


def _check_all_values_used(
    plan: Plan, values: Mapping[str, Mapping[str, None]], config: Config
) -> None:
    """Raise `UsageError` if no variant of `plan` uses one of `values`, unless a rule skips it."""
    used_values = {item for variant in plan.variants for item in variant.recipe.axes.items()}
    unsupported_rows = [row for row in plan.skipped if not row.by_rule]
    unused_values = [
        (axis, value)
        for row in unsupported_rows
        for axis, value in row.axes.items()
        if (axis, value) not in used_values and value in values.get(axis, ())
    ]
    if unused_values:
        # If an entire matrix is unsupported, report the axis value that appears in the skip reason.
        axis, value = next(
            (item for item in unused_values if item[1] in unsupported_rows[0].reason),
            unused_values[0],
        )
        reasons = dict.fromkeys(
            row.reason for row in unsupported_rows if row.axes.get(axis) == value
        )
        raise UsageError(
            f"{axis} {value} has no supported variant",
            config.format_setting(f"matrix.{axis}", list(values[axis])),
            *list(reasons)[:5],
            "Remove the value, or change the conflicting axis or setting.",
        )
    if not plan.variants:
        reasons = dict.fromkeys(row.reason for row in plan.skipped)
        raise UsageError(
            "every variant is skipped", config.format_setting("matrix"), *list(reasons)[:5]
        )


def _check_unique_names(plan: Plan, config: Config) -> None:
    axes_by_name: dict[object, dict[str, str]] = {}
    for variant in plan.variants:
        recipe = variant.recipe
        names = {
            f"the id {recipe.id}": recipe.id.lower(),
            f"the label {recipe.label!r}": (recipe.label, recipe.python, recipe.arch),
        }
        for description, name in names.items():
            if (other_axes := axes_by_name.setdefault(name, recipe.axes)) is not recipe.axes:
                raise UsageError(
                    f"two variants would have {description}",
                    config.format_setting("matrix", [other_axes, recipe.axes]),
                    "Rename a value, remove a row, or change package.default.",
                )
