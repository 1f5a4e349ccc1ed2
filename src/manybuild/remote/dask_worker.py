"""The task on a Dask worker: start a builder, and relay its streams through the scheduler."""

import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from distributed import Queue, get_worker

from manybuild.cache import eviction
from manybuild.cache.directory import Cache
from manybuild.errors import ManybuildError
from manybuild.project.unpack import extract_archive
from manybuild.remote.protocol import CHUNK_BYTES
from manybuild.util.files import hash_value, remove_tree

_MAX_QUEUED_CHUNKS = 32  # Queued chunks are stored in the scheduler's memory.
_POLL_INTERVAL_SECONDS = 0.2
_SHUTDOWN_TIMEOUT_SECONDS = 30


def run_worker_task(
    archive: bytes, run_id: str, project_key: str, job_index: int, variant_ids: Sequence[str]
) -> None:
    """Run a builder for `variant_ids`, and relay its streams.

    Raise `ChildProcessError` if the builder fails, so that Dask retries the task. A variant's
    failure is sent as a result message.
    """
    worker = get_worker()
    task = worker.get_current_task()

    def is_active() -> bool:
        """Return False once the client has cancelled the task or disconnected.

        Dask cannot stop a running task, and only changes its state.
        """
        state = worker.state.tasks.get(task)
        return state is not None and state.state != "cancelled"

    try:
        cache = Cache.from_environment()
        with (
            _open_work_directories(cache, project_key, variant_ids, archive) as directories,
            closing(Queue(run_id)) as events,
        ):
            attempt_id = f"{run_id}-{os.urandom(8).hex()}"

            def send_event(data: bytes) -> None:
                while events.qsize() > _MAX_QUEUED_CHUNKS and is_active():
                    time.sleep(0.02)
                if is_active():
                    events.put((job_index, attempt_id, str(worker.name), data))

            with closing(Queue(attempt_id)) as responses:
                if is_active():
                    _run_builder(directories, responses, send_event, is_active)
        eviction.prune_if_due(cache, eviction.get_cache_size_limit())
    except (ManybuildError, OSError) as error:
        raise ChildProcessError(f"on worker {worker.name}: {error}") from None


@contextmanager
def _open_work_directories(
    cache: Cache, project_key: str, variant_ids: Sequence[str], archive: bytes
) -> Iterator[tuple[Path, Path]]:
    """Yield the locked work directory and the extracted source bundle."""
    # Use a separate directory and lock: the client may share this cache, as over NFS.
    work_directory = cache.builds_directory / f"{project_key}-cluster"
    bundle_directory = work_directory / f".parcel-{variant_ids[0]}"
    # A builder uses all the cores available to it, however Dask's workers and threads divide them.
    core_set_id = hash_value([socket.gethostname(), sorted(os.sched_getaffinity(0))])[:16]
    with ExitStack() as stack:
        stack.enter_context(cache.acquire_lock("cache", shared=True))
        for name in (
            f"cores-{core_set_id}",
            *(f"{work_directory.name}-{variant_id}" for variant_id in sorted(variant_ids)),
        ):
            stack.enter_context(cache.acquire_lock(name))
        remove_tree(bundle_directory)
        bundle_directory.mkdir(parents=True)
        stack.callback(remove_tree, bundle_directory)
        with tempfile.NamedTemporaryFile(dir=bundle_directory) as file:
            file.write(archive)
            file.flush()
            extract_archive(Path(file.name), bundle_directory)
        yield work_directory, bundle_directory


def _run_builder(
    directories: Sequence[Path],
    responses: Queue,
    send_event: Callable[[bytes], None],
    is_active: Callable[[], bool],
) -> None:
    def forward_responses(stream: IO[bytes]) -> None:
        # Closing the stream interrupts the builder. Dask raises many exception types while its
        # worker shuts down.
        with suppress(Exception), stream:
            while data := responses.get():
                stream.write(data)
                stream.flush()

    command: list[str | Path] = [
        sys.executable,
        "-P",
        "-m",
        "manybuild.remote.builder",
        *directories,
    ]
    with (
        tempfile.TemporaryFile() as stderr_file,
        # In a separate session, the builder outlives a killed worker long enough to stop its
        # builds.
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr_file,
            start_new_session=True,
        ) as builder,
    ):
        assert builder.stdout
        forwarder_thread = threading.Thread(
            target=forward_responses, args=[builder.stdin], daemon=True
        )
        forwarder_thread.start()
        try:
            send_event(b"")  # An empty event signals the client to send the build request.
            while is_active():
                if select.select([builder.stdout], [], [], _POLL_INTERVAL_SECONDS)[0]:
                    if not (data := _read_available(builder.stdout)):
                        builder.wait()
                        break
                    send_event(data)
        finally:
            responses.put(b"")
            forwarder_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        builder.stdout.close()
        if builder.wait():
            stderr_file.seek(0)
            stderr_tail = stderr_file.read().decode(errors="replace").splitlines()[-15:]
            raise ManybuildError(
                f"the builder exited with status {builder.returncode}", *stderr_tail
            )


def _read_available(stream: IO[bytes]) -> bytes:
    """Read up to `CHUNK_BYTES` from `stream`.

    A pipe buffers only 64 kB, and each chunk requires two round trips to the scheduler.
    """
    data = bytearray()
    while len(data) < CHUNK_BYTES and select.select([stream], [], [], 0.002)[0]:
        if not (chunk := os.read(stream.fileno(), CHUNK_BYTES)):
            break
        data += chunk
    return bytes(data)
