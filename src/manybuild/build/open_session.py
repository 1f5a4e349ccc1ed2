"""Open a build session: acquire the locks, scan the sources and start the compile server."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from manybuild.artifacts.manifest import SUFFIX
from manybuild.build.checkout import Checkout
from manybuild.build.options import BuildOptions
from manybuild.build.session import BuildSession
from manybuild.cache.directory import Cache
from manybuild.compile.cache.object_cache import SharedCache
from manybuild.compile.job_pool import JobPool
from manybuild.compile.limits import get_usable_core_count, get_usable_memory, reserve_concurrency
from manybuild.compile.server import CompileServer
from manybuild.compile.session import CompileService
from manybuild.config.sizes import parse_size
from manybuild.errors import UsageError
from manybuild.plan.recipe import Recipe
from manybuild.project import snapshot
from manybuild.project.locate import Project
from manybuild.project.metadata import ProjectMetadata
from manybuild.toolchain import requests
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.util import process
from manybuild.util.files import remove_tree
from manybuild.workspace.workspace import NO_COMMIT_EPOCH

_logger = logging.getLogger(__name__)

SNAPSHOT_DIRECTORY = ".sources"  # In the work directory, and in a source bundle.


def scan_sources(
    project: Project, metadata: ProjectMetadata, cache: Cache, *output_directories: Path
) -> snapshot.Sources:
    """Scan the sources of `project`, excluding `output_directories` and `cache`."""
    excluded_directories = [*output_directories, cache.root]
    # Also exclude the default output directory when a different one is specified.
    if any(project.default_output_directory.glob(f"*{SUFFIX}")):
        excluded_directories.append(project.default_output_directory)
    return snapshot.scan_sources(project, excluded_directories, metadata.name)


@contextmanager
def open_session(
    project: Project,
    metadata: ProjectMetadata,
    recipes: Sequence[Recipe],
    environments: EnvironmentManager,
    options: BuildOptions,
    *,
    on_notice: Callable[[str], None],
    shared_cache: SharedCache | None = None,
) -> Iterator[BuildSession]:
    """Yield a session for `recipes`, holding the project's lock.

    If another run holds a lock, call `on_notice` with a message, and wait.
    """
    if sys.platform != "linux":
        raise UsageError(
            "builds run on Linux only", "The plan and explain commands support this platform."
        )
    cache = environments.cache
    output_directory = project.get_output_directory(options.output_directory)
    if project.directory.is_relative_to(output_directory):
        raise UsageError(
            f"output directory {output_directory} contains the project",
            "Specify a separate directory, such as dist.",
        )
    work_directory = cache.builds_directory / project.cache_key
    snapshot_directory = work_directory / SNAPSHOT_DIRECTORY
    on_wait = partial(on_notice, "waiting for another run of manybuild")
    with (
        cache.acquire_lock("cache", shared=True, on_wait=on_wait),
        cache.acquire_lock(f"project-{project.cache_key}", on_wait=on_wait),
        create_session(
            metadata,
            Checkout(scan_sources(project, metadata, cache, output_directory), snapshot_directory),
            recipes,
            environments,
            options,
            work_directory=work_directory,
            shared_cache=shared_cache,
        ) as session,
    ):
        process.kill_orphans(work_directory)
        for recipe in (build for variant in recipes for build in variant.split_into_builds()):
            for request in requests.get_toolchain_requests(recipe).values():
                environments.check_locked(request)
            environments.check_locked(session.get_build_requirements(recipe))
        try:
            yield session
        finally:
            remove_tree(snapshot_directory)
            remove_tree(session.stash_directory)


@contextmanager
def create_session(
    metadata: ProjectMetadata,
    checkout: Checkout,
    recipes: Sequence[Recipe],
    environments: EnvironmentManager,
    options: BuildOptions,
    *,
    work_directory: Path,
    shared_cache: SharedCache | None = None,
) -> Iterator[BuildSession]:
    """Yield a session with a running compile server. The caller must hold the locks.

    A builder in a container or on a cluster worker calls this instead of `open_session`.
    """
    core_count = get_usable_core_count()
    memory_limits = [parse_size(recipe.build.memory) for recipe in recipes if recipe.build.memory]
    memory_bytes = min([get_usable_memory(), *memory_limits])
    pool_size, max_calls = reserve_concurrency(
        options.jobs or max((r.build.jobs or core_count for r in recipes), default=core_count)
    )
    # An explicit job count is never exceeded.
    has_job_limit = bool(options.jobs) or any(recipe.build.jobs for recipe in recipes)
    _logger.info("job pool: %d jobs, %d MiB of memory", pool_size, memory_bytes >> 20)
    _logger.debug("work directory: %s", work_directory)
    compile_service = CompileService(
        JobPool(pool_size, memory_bytes, elastic=not has_job_limit),
        environments.cache,
        shared_cache=shared_cache,
        verify_hits=options.verify_cache,
        profile=options.profile,
    )
    with CompileServer(max_calls) as server:
        yield BuildSession(
            options=options,
            project=metadata,
            checkout=checkout,
            environments=environments,
            work_directory=work_directory,
            compile_service=compile_service,
            compile_server=server,
            epoch=_get_source_date_epoch(checkout.sources),
        )


def _get_source_date_epoch(sources: snapshot.Sources) -> int:
    """Return $SOURCE_DATE_EPOCH, or else the commit time of `sources`."""
    epoch = os.environ.get("SOURCE_DATE_EPOCH", "")
    if epoch and not epoch.isdecimal():
        raise UsageError(f"SOURCE_DATE_EPOCH is {epoch!r}", "Set it to seconds since 1970.")
    return int(epoch or (sources.head.time if sources.head else NO_COMMIT_EPOCH))
