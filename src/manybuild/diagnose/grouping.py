"""Group variants that fail identically, and find the axis values that distinguish them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Protocol

from manybuild.compat.accelerator import Accelerator
from manybuild.errors import Finding

Axes = Mapping[str, str]
Signature = tuple[str, str]


class DiagnosedResult(Protocol):
    """The result of one variant."""

    @property
    def error(self) -> str | None: ...

    @property
    def findings(self) -> Sequence[Finding]:
        """The diagnosed causes of `error`, or the warnings if the variant succeeded."""


def get_error_signature(result: DiagnosedResult) -> Signature:
    """Return a grouping key for the failed `result`, derived from its primary cause."""
    return (
        _get_finding_signature(result.findings[0]) if result.findings else ("", result.error or "")
    )


def group_by_error[Result: DiagnosedResult](
    results: Iterable[Result], get_signature: Callable[[Result], Signature] = get_error_signature
) -> list[list[Result]]:
    """Group the failed `results` by `get_signature`, preserving their order."""
    groups: dict[Signature, list[Result]] = {}
    for result in results:
        if result.error:
            groups.setdefault(get_signature(result), []).append(result)
    return list(groups.values())


def group_by_warning[Result: DiagnosedResult](
    results: Iterable[Result],
) -> list[tuple[Finding, list[Result]]]:
    """Return each distinct warning of the successful `results`, with the results that report it."""
    groups: dict[Signature, tuple[Finding, list[Result]]] = {}
    for result in results:
        for warning in () if result.error else result.findings:
            _, group = groups.setdefault(_get_finding_signature(warning), (warning, []))
            if not group or group[-1] is not result:
                group.append(result)
    return list(groups.values())


def _get_finding_signature(finding: Finding) -> Signature:
    """Return a grouping key for `finding`: its cause, and its fix or normalized message."""
    if finding.cause not in ("source-error", "unknown", "test-failed"):
        return finding.cause, finding.fix
    # These causes are generic, so compare the message, excluding paths and numbers.
    return finding.cause, re.sub(r"\S*/|\d+", "", finding.evidence.partition("\n")[0])


def describe_common_axes(group: Sequence[Axes], others: Sequence[Axes]) -> str:
    """Describe the axis values that separate `group` from `others`, or return "" if none do.

    An example is "all and only cuda-13.0".
    """
    if not others:
        return "every variant" if len(group) > 1 else ""
    group_labels, other_labels = (
        [_list_axis_labels(axes) for axes in group],
        [_list_axis_labels(axes) for axes in others],
    )
    common_labels = [
        label for label in group_labels[0] if all(label in labels for labels in group_labels)
    ]
    for size in range(1, 4):
        for combination in combinations(common_labels, size):
            if not any(all(label in labels for label in combination) for labels in other_labels):
                return f"all and only {' with '.join(combination)}"
    for axis in group[0]:
        values = dict.fromkeys(axes.get(axis, "") for axes in group)
        if "" not in values and not any(axes.get(axis) in values for axes in others):
            return (
                f"all and only {' and '.join(_format_axis_label(axis, value) for value in values)}"
            )
    distinguishing_labels = [
        label for label in common_labels if not all(label in labels for labels in other_labels)
    ]
    return f"only {distinguishing_labels[0]}, but not all of it" if distinguishing_labels else ""


def _format_axis_label(axis: str, value: str) -> str:
    return value if axis in ("accel", "abi", "arch") else f"{axis} {value}"


def _list_axis_labels(axes: Axes) -> list[str]:
    accelerator = Accelerator.try_parse(axes.get("accel", ""))
    return [
        *(_format_axis_label(axis, value) for axis, value in axes.items()),
        *([accelerator.kind] if accelerator and accelerator.is_gpu else []),
    ]
