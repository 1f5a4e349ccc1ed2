"""Enforce the memory budget on running compilers."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manybuild.compile.job_pool import Job
from manybuild.util import process

_SAMPLE_INTERVAL_SECONDS = 0.1


class MonitoredProcess:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.start_time = time.monotonic()
        self.peak_bytes = 0
        self.was_preempted = False  # Killed by the monitor to free memory.

    def record_sample(self, resident_bytes: int) -> None:
        self.peak_bytes = max(self.peak_bytes, resident_bytes)
        self.job.memory_bytes = max(self.job.memory_bytes, self.peak_bytes)


class MemoryMonitor:
    """A sampler of each compiler's memory use, including its children.

    When the total exceeds `budget_bytes`, it kills the most recently started compiler, which is the
    cheapest to restart. The kernel's OOM killer ignores the restart cost, and in some containers it
    kills every process.
    """

    def __init__(self, budget_bytes: float) -> None:
        self._budget_bytes = budget_bytes
        self._processes: dict[int, MonitoredProcess] = {}
        self._active_event = threading.Event()
        # The thread ends when the monitor is garbage collected.
        weakref.finalize(self, self._active_event.set)
        arguments = (weakref.ref(self), self._active_event)
        threading.Thread(target=_run_sample_loop, args=arguments, daemon=True).start()

    @contextmanager
    def monitor_session(self, session: int, job: Job) -> Iterator[MonitoredProcess]:
        """Monitor the processes of `session`, the PID of a session leader, for `job`."""
        self._processes[session] = MonitoredProcess(job)
        self._active_event.set()
        try:
            yield self._processes[session]
        finally:
            del self._processes[session]

    def take_sample(self) -> None:
        processes = {
            session: entry
            for session, entry in dict(self._processes).items()
            if not entry.was_preempted
        }
        if not processes:
            return
        self._active_event.set()
        rss_by_session = _read_resident_bytes(set(processes))
        for session, monitored_process in processes.items():
            monitored_process.record_sample(rss_by_session[session])
        if len(processes) > 1 and rss_by_session.total() > self._budget_bytes:
            newest_session = max(processes, key=lambda session: processes[session].start_time)
            processes[newest_session].was_preempted = True
            process.kill_session(newest_session)


def _run_sample_loop(
    monitor_reference: weakref.ref[MemoryMonitor], active_event: threading.Event
) -> None:
    while active_event.wait():
        active_event.clear()
        time.sleep(_SAMPLE_INTERVAL_SECONDS)
        if not (monitor := monitor_reference()):
            return
        monitor.take_sample()
        del monitor


def _read_resident_bytes(sessions: set[int]) -> Counter[int]:
    """Return the resident set size of each of `sessions`, in bytes."""
    rss_by_session: Counter[int] = Counter()
    page_size = os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):  # Without a free descriptor, skip this sample and keep monitoring.
        for pid, session in process.list_session_members(sessions):
            with suppress(OSError):
                rss_by_session[session] += (
                    int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * page_size
                )
    return rss_by_session
