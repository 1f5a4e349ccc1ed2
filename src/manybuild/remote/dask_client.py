"""Run remote jobs on an existing Dask cluster, which schedules them and retries after a crash."""

import ipaddress
import json
import logging
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from manybuild.build.options import BuildOptions
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.session import BuildSession
from manybuild.build.tracker import VariantTracker
from manybuild.errors import ManybuildError, UsageError
from manybuild.plan.recipe import Recipe
from manybuild.remote import code_version, source_bundle
from manybuild.remote.builder_connection import get_secret_env
from manybuild.remote.job import RemoteJob
from manybuild.util import process

try:
    import dask.config
    from distributed import Client, Future, KilledWorker, Queue, Security
    from distributed.comm.addressing import get_address_host_port, parse_address
except ImportError:
    raise UsageError(
        "--cluster requires Dask", "Install manybuild with its extra: pip install '.[cluster]'."
    ) from None

_logger = logging.getLogger(__name__)

# The user can override this connect timeout. Dask's default is too slow to report a wrong address.
_CONNECT_TIMEOUT_CONFIG = {"distributed": {"comm": {"timeouts": {"connect": "10s"}}}}
_MAX_RETRIES = 3  # For example, a batch system can stop the builder before it stops the worker.
_ENCRYPTED_SCHEMES = ("tls://", "wss://")
_VERSION_MISMATCH_FIX = "Install the same Python, Dask and manybuild on this host and all workers."


def _create_task_functions() -> tuple[Callable[[], str], Callable[..., str]]:
    """Return the version probe and the build task, as local functions.

    Local functions are pickled by value, so they load on a worker whose manybuild is missing or has
    another version.
    """

    def get_installed_version() -> str:
        try:
            from manybuild.remote.code_version import get_code_version
        except ImportError:
            return "no manybuild with cluster support"
        return get_code_version()

    def run_manybuild_task(task: tuple[Any, ...], expected: str) -> str:
        if (installed_version := get_installed_version()) == expected:
            from manybuild.remote.dask_worker import run_worker_task

            run_worker_task(*task)
        return installed_version

    return get_installed_version, run_manybuild_task


def is_secure_address(address: str) -> bool:
    """Return whether traffic to `address` is encrypted or uses the loopback interface."""
    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    with suppress(ValueError):
        return address.startswith(_ENCRYPTED_SCHEMES) or (
            parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        )
    return False


def _is_secure_cluster(client: Client) -> bool:
    # Through a tunnel, the client's scheduler address is a loopback address although the workers
    # are remote.
    addresses = [cast(Any, client.scheduler).address, client.scheduler_info()["address"]]
    return all(map(is_secure_address, addresses))


def get_worker_cache_url(url: str, *, is_secure: bool) -> str:
    """Return `url` if workers may use it directly, or "" to relay the cache through this host."""
    is_local = "://" not in url or re.search(r"\b(file|local|unix)://", url)
    may_hold_credentials = "@" in url or "?" in url
    return "" if is_local or (may_hold_credentials and not is_secure) else url


class DaskExecutor:
    """Builds every variant on the workers of a Dask cluster."""

    name = "Dask"

    def __init__(
        self,
        address: str,
        variant_groups: Sequence[Sequence[str]],
        *,
        on_notice: Callable[[str], None],
    ) -> None:
        """Each of `variant_groups` contains the IDs of the variants to build on one worker."""
        self._address, self._variant_groups = address, variant_groups
        # Deduplicate notices: all builders on a worker report the same warning.
        self._notify = cache(on_notice)

    def accepts_recipe(self, recipe: Recipe) -> bool:
        return True

    def prefetch_inputs(self, recipes: Sequence[Recipe]) -> None:
        """Do nothing: the workers pull the images, and this host may have no container engine."""

    def build_variants(
        self, variants: Sequence[VariantTracker], session: BuildSession, output: OutputDirectory
    ) -> None:
        with self._open_client() as client:
            self._validate_cluster(client, [tracker.recipe for tracker in variants])
            trackers = {tracker.recipe.id: tracker for tracker in variants}
            all_jobs = (
                RemoteJob([trackers[name] for name in group if name in trackers], session, output)
                for group in self._variant_groups
            )
            pending_jobs = [job for job in all_jobs if job.list_unfinished()]
            with source_bundle.create_source_bundle(session) as bundle_directory:
                archive = source_bundle.archive_source_bundle(bundle_directory)
            run_id = f"manybuild-{os.urandom(8).hex()}"
            tasks = [
                (
                    archive,
                    run_id,
                    session.work_directory.name,
                    job_index,
                    [recipe.id for recipe in job.recipes],
                )
                for job_index, job in enumerate(pending_jobs)
            ]
            with closing(Queue(run_id, client)) as events:
                # Submit all tasks in one call, so that the archive is uploaded once.
                futures = client.map(
                    _create_task_functions()[1],
                    tasks,
                    expected=code_version.get_code_version(),
                    key=run_id,
                    pure=False,
                    retries=_MAX_RETRIES,
                )
                _logger.info(
                    "submitted %d tasks, with %d bytes of sources", len(tasks), len(archive)
                )
                running_jobs = dict(enumerate(zip(pending_jobs, futures, strict=True)))
                self._process_events(client, events, running_jobs, session.options)

    @contextmanager
    def _open_client(self) -> Iterator[Client]:
        """Yield a connected Dask client. Exiting the context cancels the running tasks."""
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        dask.config.update_defaults(_CONNECT_TIMEOUT_CONFIG)
        with warnings.catch_warnings():
            # Versions are checked separately, and a large source archive is expected.
            warnings.filterwarnings("ignore", module="distributed")
            try:
                client = Client(
                    _validate_address(_resolve_scheduler_address(self._address)),
                    set_as_default=False,
                )
            except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
                raise (ManybuildError if isinstance(error, OSError) else UsageError)(
                    f"cannot connect to a Dask scheduler at {self._address}",
                    str(error.__cause__ or error),
                    "Specify the address that dask scheduler prints, or its --scheduler-file.",
                ) from None
            try:
                with client:
                    yield client
            except OSError as error:
                if error.errno and not isinstance(error, ConnectionError):
                    raise  # A local error, such as a full disk.
                raise ManybuildError(
                    f"lost the connection to the Dask scheduler at {self._address}",
                    str(error),
                    "Rerun the build. Finished variants are not rebuilt.",
                ) from None

    def _validate_cluster(self, client: Client, recipes: Sequence[Recipe]) -> None:
        versions: Any = client.get_versions()
        local_versions = _format_versions(versions["client"])
        peer_versions = {"the scheduler": versions["scheduler"]}
        peer_versions |= {
            f"worker {name}": peer_version for name, peer_version in versions["workers"].items()
        }
        for peer_name, peer_version in peer_versions.items():
            _require_same_version(peer_name, _format_versions(peer_version), local_versions)
        installations: Any = client.run(_create_task_functions()[0], on_error="ignore")
        for name, peer_version in installations.items():
            _require_same_version(f"worker {name}", peer_version, code_version.get_code_version())
        if not installations:
            self._notify("the cluster has no workers yet; waiting for one")
        if (secret_env := get_secret_env(recipes)) and not _is_secure_cluster(client):
            raise UsageError(
                f"{', '.join(secret_env)} would be sent over the network unencrypted",
                "Use a tls:// cluster, or set the environment variable only on the workers.",
            )

    def _process_events(
        self,
        client: Client,
        events: Queue,
        running_jobs: dict[int, tuple[RemoteJob, Future[str]]],
        options: BuildOptions,
    ) -> None:
        attempt_queues: dict[int, Queue] = {}
        url = get_worker_cache_url(options.shared_cache_url, is_secure=_is_secure_cluster(client))
        while running_jobs:
            process.raise_if_stopping()
            # Poll the futures before the event queue: a task's last event is queued before the task
            # is done.
            finished_indexes = [
                job_index for job_index, (_, future) in running_jobs.items() if future.done()
            ]
            new_events = events.get(batch=True)
            for job_index, attempt, worker, data in new_events:
                if job_index not in running_jobs:
                    continue
                job, future = running_jobs[job_index]
                if not data:
                    if job_index in attempt_queues:
                        attempt_queues[job_index].close()
                        self._notify(
                            f"a worker's build did not finish; retrying its variants on {worker}"
                        )
                    attempt_queues[job_index] = Queue(attempt, client)
                    _logger.info("task %d started on worker %s", job_index, worker)
                    location = f"on worker {worker}"
                    job.start_attempt(
                        attempt_queues[job_index].put,
                        location,
                        environ={},
                        jobs=options.jobs,
                        shared_cache_url=url,
                    )
                # Ignore events from abandoned attempts.
                elif attempt == attempt_queues[job_index].name:
                    try:
                        for text in job.receive_data(data):
                            self._notify(text)
                    except ManybuildError as error:
                        job.fail_unfinished(error)
                        future.cancel()
            for job_index in finished_indexes:
                job, future = running_jobs.pop(job_index)
                if job.list_unfinished():
                    job.fail_unfinished(_get_termination_error(future))
                if job_index in attempt_queues:
                    attempt_queues.pop(job_index).close()
                future.release()
            if not new_events:
                time.sleep(0.03)


def _resolve_scheduler_address(address: str) -> str:
    """Return `address`, or the address in the scheduler file at that path.

    Dask would wait forever for a missing scheduler file.
    """
    if "://" in address or not (
        address.endswith(".json") or "/" in address or os.path.isfile(address)
    ):
        return address
    try:
        return str(json.loads(Path(address).expanduser().read_bytes())["address"])
    except FileNotFoundError:
        raise UsageError(f"the scheduler file {address} does not exist") from None
    except OSError, ValueError, KeyError, TypeError:
        raise UsageError(f"{address} is not a valid Dask scheduler file") from None


def _validate_address(address: str) -> str:
    """Return `address`, or raise `ValueError` or `UsageError` if it is invalid.

    With an invalid address, Dask's client would print a traceback at exit.
    """
    if not 0 < get_address_host_port(address)[1] < 1 << 16:
        raise ValueError("the port must be from 1 to 65535")
    security = Security()
    # Dask's configuration can change the default scheme.
    is_encrypted = f"{parse_address(address)[0]}://" in _ENCRYPTED_SCHEMES
    if is_encrypted and not security.get_connection_args("client")["ssl_context"]:
        raise UsageError(
            f"{address} requires TLS certificates",
            "Set distributed.comm.tls.ca-file, client.cert and client.key in Dask's configuration.",
        )
    if security.require_encryption and not is_encrypted:
        raise ValueError("Dask's configuration requires encryption, as with tls://")
    return address


def _format_versions(versions: dict[str, Any]) -> str:
    packages = versions["packages"]
    python = ".".join(packages["python"].split(".")[:2])
    return f"Dask {packages['distributed']} on Python {python}"


def _require_same_version(peer_name: str, peer_version: str, local_version: str) -> None:
    if peer_version != local_version:
        raise UsageError(
            f"{peer_name} has {peer_version}, and this host has {local_version}",
            _VERSION_MISMATCH_FIX,
        )


def _get_termination_error(future: Future[str]) -> ManybuildError:
    if future.cancelled():
        raise ConnectionError("it cancelled the build")
    if isinstance(error := future.exception(), KilledWorker):
        return ManybuildError(
            "every worker that started this variant died, and Dask stopped retrying",
            "See the workers' logs. Memory and time limits are the usual causes.",
        )
    if error:
        return ManybuildError(
            f"the build was stopped {_MAX_RETRIES + 1} times", str(error) or repr(error)
        )
    _require_same_version(
        "a worker that joined later", future.result(), code_version.get_code_version()
    )
    return ManybuildError("the worker's task exited without a result")
