"""The interface between the scheduler and the code that runs builds."""

from collections.abc import Sequence
from typing import Protocol

from manybuild.build.output_directory import OutputDirectory
from manybuild.build.session import BuildSession
from manybuild.build.tracker import VariantTracker
from manybuild.plan.recipe import Recipe


class Executor(Protocol):
    """Builds variants in this process, in containers, or on a Dask cluster."""

    @property
    def name(self) -> str:
        """The executor's name in log records."""

    def accepts_recipe(self, recipe: Recipe) -> bool:
        """Return whether this executor can build `recipe`."""

    def prefetch_inputs(self, recipes: Sequence[Recipe]) -> None:
        """Fetch the inputs that are required to compute the identities of `recipes`."""

    def build_variants(
        self, variants: Sequence[VariantTracker], session: BuildSession, output: OutputDirectory
    ) -> None:
        """Build `variants`, publish their artifacts to `output`, and finish each tracker.

        A variant's failure is reported through its tracker. An exception aborts the run.
        """
