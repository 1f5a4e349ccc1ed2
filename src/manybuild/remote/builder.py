"""The builder, which executes one `BuildRequest` in a container or on a cluster worker.

Its arguments are the work directory and the source bundle's directory.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from manybuild.backends import base
from manybuild.build.checkout import Checkout
from manybuild.build.open_session import create_session
from manybuild.build.options import BuildOptions
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.prepare import get_shell_log_path, open_shell_workspace
from manybuild.build.scheduler import Scheduler
from manybuild.build.session import STASH_DIRECTORY, BuildSession
from manybuild.cache.directory import Cache
from manybuild.cache.remote_storage import RemoteStorage
from manybuild.compile.cache.object_cache import SharedCache
from manybuild.errors import ManybuildError, UsageError
from manybuild.remote import container_exec, credentials, source_bundle
from manybuild.remote.client_connection import (
    ClientConnection,
    RelayedCache,
    RemoteEnvironmentManager,
)
from manybuild.remote.executors import create_host_executors
from manybuild.remote.protocol import (
    BuildRequest,
    EnvironmentReady,
    ErrorMessage,
    Notice,
    ProfileData,
    SharedCacheConfig,
)
from manybuild.remote.reporting import report_progress
from manybuild.toolchain import requests
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.util.files import remove_tree
from manybuild.util.process import Cancellation
from manybuild.util.variant_log import VariantLog


def _serve_request(
    connection: ClientConnection, work_directory: Path, bundle_directory: Path
) -> None:
    request = connection.build_request.result()
    os.environ.update(request.environ)
    credentials.install_home_files()
    environments = RemoteEnvironmentManager(Cache.from_environment(), connection)
    sources = structs.replace(
        request.sources, root=source_bundle.attach_git_objects(request.sources, bundle_directory)
    )
    metadata = structs.replace(request.metadata, directory=sources.root / sources.subdirectory)
    if sources.repositories:
        _ensure_git(EnvironmentManager(environments.cache))  # manybuild.lock does not pin git.
    options = BuildOptions(
        jobs=request.jobs,
        configure_only=request.action == "configure",
        profile=request.profile,
        verify_cache=request.verify_cache,
    )
    with (
        _open_shared_cache(request.shared_cache, connection) as shared_cache,
        create_session(
            metadata,
            Checkout(sources, snapshot_directory=None),
            request.recipes,
            environments,
            options,
            work_directory=work_directory,
            shared_cache=shared_cache,
        ) as session,
    ):
        if request.action in ("enter", "resume"):
            _hold_environment_open(request, session, connection)
        else:
            # The client removes this directory, even if the builder is killed.
            output_directory = bundle_directory / STASH_DIRECTORY / f".output-{os.urandom(6).hex()}"
            _build_variants(request, session, connection, output_directory)


def _ensure_git(environments: EnvironmentManager) -> None:
    """Install git if it is missing, as in NVIDIA's images. Version computation requires git."""
    if not shutil.which("git"):
        bin_directory = environments.install_prefix(requests.get_git_request()) / "bin"
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(bin_directory)])


def _build_variants(
    request: BuildRequest,
    session: BuildSession,
    connection: ClientConnection,
    output_directory: Path,
) -> None:
    recipes_by_id = {recipe.id: recipe for recipe in request.recipes}
    output = OutputDirectory(output_directory, request.project, recipes_by_id)
    scheduler = Scheduler(session, output, create_host_executors())
    try:
        with report_progress(connection, output) as on_event:
            scheduler.run_variants(request.recipes, on_event)
        connection.send_message(ProfileData(time.monotonic(), session.compile_service.records))
    finally:
        remove_tree(output_directory)


@contextmanager
def _open_shared_cache(
    cache_config: SharedCacheConfig | None, connection: ClientConnection
) -> Iterator[SharedCache | None]:
    def send_warning(text: str) -> None:
        connection.send_message(Notice(text))

    remote_cache = None
    if cache_config and cache_config.url:
        try:
            remote_cache = RemoteStorage(
                cache_config.url,
                "the shared cache",
                writable=cache_config.writable,
                warn=send_warning,
            )
        except UsageError as error:  # The storage client library is not installed on this host.
            send_warning(f"warning: {error}")
    yield (
        RelayedCache(connection, cache_config.writable)
        if cache_config and not cache_config.url
        else remote_cache
    )
    if remote_cache:
        remote_cache.wait_for_uploads()


def _hold_environment_open(
    request: BuildRequest, session: BuildSession, connection: ClientConnection
) -> None:
    (recipe,) = request.recipes
    log = VariantLog(get_shell_log_path(recipe, session), secret_names=recipe.build.secrets)
    resume = request.action == "resume"
    with open_shell_workspace(recipe, session, log, resume=resume) as workspace:
        env = base.create_backend(workspace, session.project).get_build_env()
        container_exec.save_environment(workspace.project_directory, env)
        connection.send_message(EnvironmentReady(str(workspace.project_directory), env))
        signal.pause()


def main() -> int:
    # A parent that started this process in the background may have set SIGINT to be ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cancellation = Cancellation()
        connection = ClientConnection(cancellation)
        try:
            with cancellation.activate():
                _serve_request(connection, *map(Path, sys.argv[1:]))
        except (ManybuildError, OSError) as error:
            connection.send_message(ErrorMessage.from_exception(error))
            return 1
    except KeyboardInterrupt, BrokenPipeError:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
