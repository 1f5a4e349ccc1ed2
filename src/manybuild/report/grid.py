"""A matrix of any number of axes, laid out in rows and columns."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from manybuild.artifacts.build_record import SkippedRecord
from manybuild.plan.axes import Axes, sort_axes
from manybuild.report.results import BuildReport, VariantReport

GridKey = tuple[str, ...]  # One value for each of some axes; empty if a variant has no such axis.

_MAX_COLUMNS = 12


class Grid(Struct, frozen=True, kw_only=True):
    constant_axes: dict[str, str]  # The axes that have only one value.
    column_axes: list[str]
    row_axes: list[str]
    columns: list[GridKey]
    rows: dict[GridKey, list[VariantReport | SkippedRecord | None]]


def create_grid(report: BuildReport) -> Grid:
    """Lay out the variants of `report` in a grid.

    The columns are the Python axis, plus the last axes while rows exceed `_MAX_COLUMNS`. Rows
    and columns without a build are omitted, so that a sparse matrix stays small.
    """
    result_axes = [result.axes for result in report.results]
    names = sort_axes(list(dict.fromkeys(axis for axes in result_axes for axis in axes)))
    axis_values = {
        name: dict.fromkeys(axes.get(name, "") for axes in result_axes) for name in names
    }
    value_ranks = {
        name: {value: rank for rank, value in enumerate(axis_values[name])} for name in names
    }
    varying_axes = [name for name in names if len(value_ranks[name]) > 1]

    def list_keys(axis_names: Sequence[str]) -> list[GridKey]:
        unique_keys = {_get_grid_key(axes, axis_names) for axes in result_axes}
        return sorted(
            unique_keys,
            key=lambda key: [value_ranks[axis_names[i]][value] for i, value in enumerate(key)],
        )

    column_axes: list[str] = []
    for candidate in (*varying_axes[:1], *reversed(varying_axes[1:])):
        candidate_axes = [name for name in varying_axes if name in (*column_axes, candidate)]
        height = len(list_keys([name for name in varying_axes if name not in column_axes]))
        if len(list_keys(candidate_axes)) <= _MAX_COLUMNS and (
            not column_axes or height > _MAX_COLUMNS
        ):
            column_axes = candidate_axes
    row_axes = [name for name in varying_axes if name not in column_axes]
    constant_axes = {
        name: next(iter(value_ranks[name])) for name in names if name not in varying_axes
    }
    skipped_rows = (row for row in report.skipped if constant_axes.items() <= row.axes.items())
    entries: list[VariantReport | SkippedRecord] = [*skipped_rows, *report.results]
    cells = {
        (_get_grid_key(entry.axes, row_axes), _get_grid_key(entry.axes, column_axes)): entry
        for entry in entries
    }
    columns = list_keys(column_axes)
    return Grid(
        constant_axes=constant_axes,
        column_axes=column_axes,
        row_axes=row_axes,
        columns=columns,
        rows={row: [cells.get((row, column)) for column in columns] for row in list_keys(row_axes)},
    )


def _get_grid_key(axes: Axes, axis_names: Iterable[str]) -> GridKey:
    return tuple(axes.get(name, "") for name in axis_names)


def get_header_spans(keys: Iterable[GridKey], level: int) -> list[int]:
    """Return how many of `keys` each header at `level` spans: 0 if an earlier one covers it."""
    spans: list[int] = []
    first_index, heading = 0, None
    for index, key in enumerate(keys):
        if key[: level + 1] != heading:
            first_index, heading = index, key[: level + 1]
        spans.append(0)
        spans[first_index] += 1
    return spans
