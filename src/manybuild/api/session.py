"""The setup that `build_matrix`, `lock_matrix`, `run_gpu_tests` and `open_shell` share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from manybuild.api.events import Notice, NoticeHandler
from manybuild.api.plan import MatrixSelection
from manybuild.cache.directory import Cache
from manybuild.errors import ManybuildError
from manybuild.toolchain import lockfile
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.util import process
from manybuild.util.process import Cancellation


class CancelledError(ManybuildError):
    """The call was cancelled through its `Cancellation`. Its child processes have been killed."""


@contextmanager
def open_run[Event](
    on_event: Callable[[Event], None], cancellation: Cancellation | None
) -> Iterator[Callable[[Event], None]]:
    """Run the block under `cancellation`, and raise `CancelledError` if that stops it.

    Yield a handler that any thread may call, and that never calls `on_event` concurrently. An
    exception in `on_event` stops the block, and is raised here: in the thread that sent the event,
    it would be recorded as a variant's failure.
    """
    lock, run_cancellation = threading.RLock(), Cancellation()
    callback_errors: list[Exception] = []

    def handle_event(event: Event) -> None:
        with lock:
            if callback_errors:
                return
            try:
                on_event(event)
            except Exception as error:
                callback_errors.append(error)
                run_cancellation.cancel()

    cancellation = cancellation or Cancellation()
    try:
        with cancellation.activate(), run_cancellation.activate():
            process.raise_if_stopping()
            yield handle_event
    except process.StopRequested:
        if not callback_errors:
            if not cancellation.is_cancelled:
                raise
            raise CancelledError("the run was cancelled") from None
    if callback_errors:
        raise callback_errors[0]


def create_notifier(on_event: NoticeHandler) -> Callable[[str], None]:
    """Return a function that passes its message to `on_event` as a `Notice`."""
    return lambda message: on_event(Notice(message))


def create_locked_environments(
    selection: MatrixSelection, *, extend: bool = False
) -> EnvironmentManager:
    """Return an environment manager for the lock file of `selection`, if there is one.

    With `extend`, requests that are missing from the lock file are resolved instead of rejected.
    """
    cache = Cache.from_environment()
    return EnvironmentManager(cache, lockfile.read_lockfile(selection.lock_file), extend=extend)


def get_project_name(selection: MatrixSelection) -> str:
    return selection.metadata.name or selection.project.name
