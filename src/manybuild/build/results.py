"""The immutable result of building one variant."""

import itertools
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Self

from msgspec import Struct

from manybuild.errors import Finding
from manybuild.plan.recipe import Recipe
lazy from manybuild.compile.session import CompileStats


class VariantStatus(StrEnum):
    BUILT = "built"
    UP_TO_DATE = "up-to-date"
    FAILED = "failed"
    CONFIGURED = "configured"


class CompileCounts(Struct, frozen=True, kw_only=True):
    """A snapshot of a variant's compile counters."""

    compiled_count: int = 0
    reused_count: int = 0
    uncached_count: int = 0  # Uncacheable calls, such as links.
    cpu_seconds: float = 0.0  # Spent in compilers and linkers.

    @classmethod
    def from_stats(cls, stats: CompileStats) -> Self:
        return cls(
            compiled_count=stats.compiled_count,
            reused_count=stats.reused_count,
            uncached_count=stats.uncached_count,
            cpu_seconds=stats.cpu_seconds,
        )


class Step(Struct, frozen=True):
    name: str
    start_time: float  # time.monotonic()


class VariantOutcome(Struct, frozen=True, kw_only=True):
    """The part of a result that a build produces: artifacts, or an error."""

    artifacts: tuple[Path, ...] = ()
    error: str = ""  # Empty unless the variant failed.
    findings: tuple[Finding, ...] = ()  # The causes of `error`, or else warnings.
    reused_from: str | None = None  # The ID of the variant whose wheel covers this one.


class VariantResult(VariantOutcome, frozen=True, kw_only=True):
    """A variant's outcome, with its status and measurements."""

    recipe: Recipe
    status: VariantStatus
    log_path: Path
    seconds: float = 0.0
    steps: tuple[Step, ...] = ()
    compile_counts: CompileCounts = CompileCounts()

    def iterate_step_spans(self) -> Iterator[tuple[str, float, float]]:
        """Yield each step's name, with its start and end time on the monotonic clock."""
        if self.steps:
            end_marker = Step("", self.steps[0].start_time + self.seconds)
            for step, next_step in itertools.pairwise([*self.steps, end_marker]):
                yield step.name, step.start_time, next_step.start_time

    def share_outcome(self) -> VariantOutcome:
        """Return the outcome of a variant that this variant's wheel covers."""
        return VariantOutcome(
            artifacts=self.artifacts,
            error=self.error,
            findings=self.findings,
            reused_from=self.recipe.id,
        )
