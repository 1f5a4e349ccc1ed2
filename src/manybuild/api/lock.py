"""Pin the toolchains and build requirements of a matrix in its lock file."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from manybuild.api.events import Notice, ignore_event
from manybuild.api.plan import PlanOptions, plan_matrix
from manybuild.api.session import create_notifier, open_run
from manybuild.build.open_session import open_session
from manybuild.build.options import BuildOptions
from manybuild.cache.directory import Cache
from manybuild.remote.lock_resolution import resolve_all_pins
from manybuild.toolchain import lockfile
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.util.process import Cancellation


class VariantResolved(Struct, frozen=True):
    """All packages of a variant have been resolved."""

    variant_id: str


class LockResult(Struct, frozen=True, kw_only=True):
    """The sorted contents of the lock file at `path`."""

    path: Path
    conda_packages: tuple[str, ...]
    python_pins: tuple[str, ...]


def lock_matrix(
    plan_options: PlanOptions | None = None,
    *,
    upgrade: bool = False,
    on_event: Callable[[VariantResolved | Notice], None] = ignore_event,
    cancellation: Cancellation | None = None,
) -> LockResult:
    """Resolve the packages of the variants that `plan_options` selects, and write the lock file.

    Existing pins are preserved unless `upgrade` is true, and always for unselected variants.
    """
    plan_options = plan_options or PlanOptions()
    with open_run(on_event, cancellation) as send_event:
        selection = plan_matrix(plan_options, on_event=send_event)
        selection.project.require_config_directory("a lock", plan_options.config_file)
        previous_lock = lockfile.read_lockfile(selection.lock_file)
        base_lock = None if upgrade else previous_lock
        environments = EnvironmentManager(
            Cache.from_environment(), base_lock, extend=True, upgrade=upgrade
        )
        with open_session(
            selection.project,
            selection.metadata,
            selection.recipes,
            environments,
            BuildOptions(),
            on_notice=create_notifier(send_event),
        ) as session:
            resolve_all_pins(
                selection.recipes, session, lambda recipe: send_event(VariantResolved(recipe.id))
            )
    pins = environments.used_pins
    if previous_lock:
        # Retain the pins of unselected variants and of other platforms.
        is_full_matrix = len(selection.recipes) == len(selection.full_plan.variants)
        pins = lockfile.merge_lockfiles(previous_lock, pins, prune=is_full_matrix)
    lockfile.write_lockfile(selection.lock_file, pins)
    conda_packages = {package for packages in pins.conda.values() for package in packages}
    python_pins = {pin for request_pins in pins.python.values() for pin in request_pins}
    return LockResult(
        path=selection.lock_file,
        conda_packages=tuple(sorted(conda_packages)),
        python_pins=tuple(sorted(python_pins)),
    )
