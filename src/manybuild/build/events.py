"""The immutable events that report the progress of a build."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from manybuild.build.results import CompileCounts, Step, VariantResult
from manybuild.plan.recipe import Recipe


class BuildStarted(Struct, frozen=True):
    """The locks are held, and the variants of `recipes` are queued."""

    recipes: tuple[Recipe, ...]


class VariantWaiting(Struct, frozen=True):
    """A variant waits for a remote builder or for an image pull. Its earlier steps are reset."""

    variant_id: str
    state: Literal["waiting", "pull"]


class StepStarted(Struct, frozen=True):
    variant_id: str
    step: Step


class CompileProgress(Struct, frozen=True):
    """A variant's compile counters have changed."""

    variant_id: str
    counts: CompileCounts


class VariantFinished(Struct, frozen=True):
    """A variant's last event."""

    result: VariantResult


BuildEvent = BuildStarted | VariantWaiting | StepStarted | CompileProgress | VariantFinished
EventHandler = Callable[[BuildEvent], None]
