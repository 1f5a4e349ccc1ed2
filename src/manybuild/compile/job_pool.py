"""The job pool, which limits concurrent compilers and schedules them by priority."""

import bisect
import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# After this delay, a short queue is assumed to contain the last jobs.
_OVERSUBSCRIBE_DELAY_SECONDS = 0.2


def get_variant_concurrency(job_count: int) -> int:
    """Return the number of concurrent variants for `job_count`. Most steps use at most one core."""
    return min(2 * job_count + 2, 32)


class Job:
    def __init__(self, sort_key: tuple[object, ...], memory_bytes: float, core_count: int) -> None:
        self.sort_key = sort_key
        self.memory_bytes = memory_bytes  # An estimate, raised if the measured usage is higher.
        # The maximum number of cores that the job can use; once it runs, the number allocated.
        self.core_count = core_count
        self.start_event = threading.Event()


class JobPool:
    """A pool that starts jobs, lowest priority value first, when a core and memory are free.

    A job that requires at least `memory_budget` bytes runs exclusively. An `elastic` pool
    oversubscribes the cores for the last few jobs: five equal jobs on two cores then take 2.5 times
    the duration of one, not 3.
    """

    def __init__(
        self, size: int, memory_budget: float = math.inf, *, elastic: bool = False
    ) -> None:
        self.size, self.memory_budget, self._is_elastic = size, memory_budget, elastic
        self.max_variants = get_variant_concurrency(size)
        self._running_jobs: set[Job] = set()
        self._waiting_jobs: list[Job] = []
        self._sequence_counter = itertools.count()
        self._lock = threading.Lock()

    @contextmanager
    def acquire_slot(
        self, *priority: float, memory_bytes: float = 0, core_count: int = 1
    ) -> Iterator[Job]:
        """Block until a job with `priority` may run, and yield it."""
        with self._lock:
            job = Job((priority, next(self._sequence_counter)), memory_bytes, core_count)
            bisect.insort(self._waiting_jobs, job, key=lambda other: other.sort_key)
            self._start_waiting_jobs(self.size)
        while not job.start_event.wait(self._get_poll_interval()):
            with self._lock:
                if len(self._running_jobs) + len(self._waiting_jobs) < 2 * self.size:
                    self._start_waiting_jobs(2 * self.size)
        try:
            yield job
        finally:
            with self._lock:
                self._running_jobs.remove(job)
                self._start_waiting_jobs(self.size)

    def _get_poll_interval(self) -> float | None:
        """Return an interval proportional to the queue length, or None if the pool is not elastic.

        This prevents thousands of waiting threads from contending for the GIL.
        """
        return (
            _OVERSUBSCRIBE_DELAY_SECONDS * max(1, len(self._waiting_jobs) // (2 * self.size))
            if self._is_elastic
            else None
        )

    def _start_waiting_jobs(self, max_cores: int) -> None:
        blocked_memory = 0.0
        busy_cores = sum(other.core_count for other in self._running_jobs)
        reserved_memory = sum(other.memory_bytes for other in self._running_jobs)
        for job in list(self._waiting_jobs):
            if busy_cores >= max_cores:
                return
            # A smaller job may start before a blocked job only if it cannot delay that job.
            can_overtake = (
                not blocked_memory
                or job.memory_bytes * self.size < self.memory_budget - blocked_memory
            )
            if not self._running_jobs or (
                can_overtake and reserved_memory + job.memory_bytes < self.memory_budget
            ):
                self._waiting_jobs.remove(job)
                # If other jobs are running, reserve half of the idle cores for later jobs.
                idle_cores = (self.size - busy_cores - len(self._waiting_jobs)) // (
                    2 if busy_cores else 1
                )
                job.core_count = max(1, min(job.core_count, idle_cores))
                self._running_jobs.add(job)
                busy_cores += job.core_count
                reserved_memory += job.memory_bytes
                job.start_event.set()
            else:
                blocked_memory = max(blocked_memory, job.memory_bytes)
