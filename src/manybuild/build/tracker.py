"""Track a variant's state, and report each change as an event."""

import threading
import time
from pathlib import Path
from typing import Literal

from manybuild.build.events import (
    CompileProgress,
    EventHandler,
    StepStarted,
    VariantFinished,
    VariantWaiting,
)
from manybuild.build.results import (
    CompileCounts,
    Step,
    VariantOutcome,
    VariantResult,
    VariantStatus,
)
from manybuild.plan.recipe import Recipe


class VariantTracker:
    """A variant's state, from queued to finished. Any thread may call its methods."""

    def __init__(self, recipe: Recipe, log_path: Path, on_event: EventHandler) -> None:
        self.recipe, self.log_path = recipe, log_path
        self._on_event = on_event
        self._lock = threading.RLock()  # Held during `on_event`, so that events are ordered.
        self._steps: list[Step] = []
        self._compile_counts = CompileCounts()
        self._result: VariantResult | None = None

    @property
    def result(self) -> VariantResult | None:
        """The result, or None until `finish_variant` is called."""
        return self._result

    def reset_progress(self, state: Literal["waiting", "pull"]) -> None:
        """Discard the steps and counts of earlier attempts, and report `state`."""
        with self._lock:
            self._steps, self._compile_counts = [], CompileCounts()
            self._on_event(VariantWaiting(self.recipe.id, state))

    def start_step(self, name: str, *, age_seconds: float = 0.0) -> None:
        """Record that the step `name` started `age_seconds` ago."""
        with self._lock:
            self._steps.append(step := Step(name, time.monotonic() - age_seconds))
            self._on_event(StepStarted(self.recipe.id, step))

    def update_counts(self, counts: CompileCounts) -> None:
        with self._lock:
            if not self._result and counts != self._compile_counts:
                self._compile_counts = counts
                self._on_event(CompileProgress(self.recipe.id, counts))

    def finish_variant(
        self, outcome: VariantOutcome, success_status: VariantStatus, seconds: float | None = None
    ) -> VariantResult:
        """Set and return the result, with `success_status` unless `outcome` has an error.

        `seconds` defaults to the time since the first step.
        """
        with self._lock:
            if seconds is None:
                seconds = time.monotonic() - self._steps[0].start_time if self._steps else 0.0
            self._result = VariantResult(
                recipe=self.recipe,
                status=VariantStatus.FAILED if outcome.error else success_status,
                log_path=self.log_path,
                seconds=seconds,
                steps=tuple(self._steps),
                compile_counts=self._compile_counts,
                artifacts=outcome.artifacts,
                error=outcome.error,
                findings=outcome.findings,
                reused_from=outcome.reused_from,
            )
            self._on_event(VariantFinished(self._result))
            return self._result
