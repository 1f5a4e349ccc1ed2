"""Select the executors of a run."""

from collections.abc import Callable, Sequence

from manybuild.build.executor import Executor
from manybuild.build.local_executor import LocalExecutor
from manybuild.build.options import BuildOptions
from manybuild.errors import UsageError
from manybuild.plan.resolve import Variant
from manybuild.remote.container import ContainerExecutor
lazy from manybuild.plan import shards
lazy from manybuild.remote.dask_client import DaskExecutor


def create_host_executors() -> list[Executor]:
    """Return the executors that build on this host: in this process, and in containers."""
    return [LocalExecutor(), ContainerExecutor()]


def create_executors(
    options: BuildOptions, variants: Sequence[Variant], on_notice: Callable[[str], None]
) -> list[Executor]:
    """Return the executors that build `variants` under `options`."""
    if options.cluster_address is None:
        return create_host_executors()
    if not (address := options.cluster_address.strip()):  # Dask would start a local cluster.
        raise UsageError("--cluster has an empty address")
    variant_groups = [
        [variant.recipe.id for variant in group]
        for group in shards.group_by_shared_objects(variants)
    ]
    return [DaskExecutor(address, variant_groups, on_notice=on_notice)]
