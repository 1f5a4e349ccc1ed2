"""Attribute each thread's child processes and elapsed time to a variant."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar, copy_context
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

_current_scope: ContextVar[ProcessScope | None] = ContextVar("scope", default=None)


class ProcessScope:
    def __init__(self, work_directory: Path, job_count: int) -> None:
        self.work_directory, self._job_count = work_directory, job_count
        self.is_stopped = False
        # One entry per thread in each state. `append` and `pop` require no lock.
        self._waiting_threads: list[None] = []
        self._working_threads: list[None] = []
        self._throttle_checks: list[Callable[[], bool]] = []

    @contextmanager
    def make_current(self) -> Iterator[None]:
        token = _current_scope.set(self)
        try:
            yield
        finally:
            _current_scope.reset(token)

    def get_progress_rate(self) -> float:
        """Return the scope's progress rate, from 0 to 1, relative to running without contention."""
        waiting_count, working_count = len(self._waiting_threads), len(self._working_threads)
        if any(is_throttled() for is_throttled in self._throttle_checks.copy()):
            waiting_count = self._job_count
        return (
            min(1, working_count / min(working_count + waiting_count, self._job_count))
            if waiting_count
            else 1
        )


def get_current_scope() -> ProcessScope | None:
    return _current_scope.get()


def create_scoped_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool of `thread_count` threads that inherit the caller's cancellations and scope."""
    return ThreadPoolExecutor(thread_count, initializer=_adopt_context, initargs=(copy_context(),))


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool of `thread_count` threads that inherit the caller's cancellations.

    The threads have no process scope, so a variant's timeout does not stop work that other variants
    share.
    """
    return _copy_unscoped_context().run(create_scoped_pool, thread_count)


def start_thread(target: Callable[[], object]) -> None:
    """Call `target` in a daemon thread that inherits the caller's cancellations, but no scope."""
    threading.Thread(target=target, daemon=True, context=_copy_unscoped_context()).start()


def _copy_unscoped_context() -> Context:
    context = copy_context()
    context.run(_current_scope.set, None)
    return context


def _adopt_context(context: Context) -> None:
    for variable, value in context.items():
        variable.set(value)


@contextmanager
def _count_thread(threads: list[None]) -> Iterator[None]:
    threads.append(None)
    try:
        yield
    finally:
        threads.pop()


def mark_waiting() -> AbstractContextManager[None]:
    """Count this thread as blocked on a job slot, another variant or a shared resource."""
    return (
        _count_thread(scope._waiting_threads) if (scope := get_current_scope()) else nullcontext()
    )


@contextmanager
def register_throttle_check(is_throttled: Callable[[], bool]) -> Iterator[None]:
    """In the block, count all jobs of the current scope as waiting while `is_throttled()`."""
    checks = scope._throttle_checks if (scope := get_current_scope()) else []
    checks.append(is_throttled)
    try:
        yield
    finally:
        checks.remove(is_throttled)


def mark_working() -> AbstractContextManager[None]:
    """Count this thread as holding a slot of the job pool."""
    return (
        _count_thread(scope._working_threads) if (scope := get_current_scope()) else nullcontext()
    )
