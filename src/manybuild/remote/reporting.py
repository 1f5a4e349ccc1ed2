"""Send the events, logs and artifacts of the builder's variants to the client."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from manybuild.artifacts.manifest import SUFFIX, read_manifest
from manybuild.build.events import (
    BuildEvent,
    CompileProgress,
    EventHandler,
    StepStarted,
    VariantFinished,
)
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.results import VariantResult
from manybuild.remote.client_connection import ClientConnection
from manybuild.remote.protocol import (
    CHUNK_BYTES,
    ArtifactChunk,
    CountsUpdate,
    LogChunk,
    ResultUpdate,
    StepUpdate,
)

_LOG_INTERVAL_SECONDS = 0.5


class _Reporter:
    def __init__(self, connection: ClientConnection, output: OutputDirectory) -> None:
        self._connection, self._output = connection, output
        self._log_lock = threading.Lock()
        # The number of bytes sent, by the ID of each unfinished variant.
        self._log_offsets = dict.fromkeys(output.recipes_by_id, 0)

    def handle_event(self, event: BuildEvent) -> None:
        match event:
            case StepStarted(variant_id, step):
                self._send_log(variant_id)
                age_seconds = time.monotonic() - step.start_time
                self._connection.send_message(StepUpdate(variant_id, step.name, age_seconds))
            case CompileProgress(variant_id, counts):
                self._connection.send_message(CountsUpdate(variant_id, counts))
            case VariantFinished(result):
                self._send_log(result.recipe.id, is_final=True)
                self._send_result(result)

    def send_all_logs(self) -> None:
        for variant_id in self._output.recipes_by_id:
            self._send_log(variant_id)

    def _send_log(self, variant_id: str, *, is_final: bool = False) -> None:
        log_path = self._output.get_log_path(variant_id)
        with self._log_lock:
            if variant_id not in self._log_offsets or not log_path.exists():
                return
            for chunk in _read_chunks(log_path, self._log_offsets[variant_id]):
                self._connection.send_message(LogChunk(variant_id), chunk)
                self._log_offsets[variant_id] += len(chunk)
            if is_final:
                del self._log_offsets[variant_id]

    def _send_result(self, result: VariantResult) -> None:
        artifacts = () if result.reused_from else result.artifacts
        for artifact_index, artifact in enumerate(artifacts):
            for chunk in _read_chunks(artifact):
                self._connection.send_message(
                    ArtifactChunk(result.recipe.id, artifact_index), chunk
                )
        manifests = (read_manifest(Path(f"{path}{SUFFIX}")) for path in artifacts)
        self._connection.send_message(
            ResultUpdate(
                variant_id=result.recipe.id,
                status=result.status,
                seconds=result.seconds,
                reused_from=result.reused_from,
                error=result.error,
                findings=result.findings,
                manifests=list(filter(None, manifests)),
            )
        )


def _read_chunks(path: Path, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


@contextmanager
def report_progress(
    connection: ClientConnection, output: OutputDirectory
) -> Iterator[EventHandler]:
    """Yield a handler that sends events to `connection`. A thread sends the logs in `output`."""
    reporter, stop_event = _Reporter(connection, output), threading.Event()

    def poll_logs() -> None:
        while not stop_event.wait(_LOG_INTERVAL_SECONDS):
            reporter.send_all_logs()

    threading.Thread(target=poll_logs, daemon=True).start()
    try:
        yield reporter.handle_event
    finally:
        stop_event.set()
