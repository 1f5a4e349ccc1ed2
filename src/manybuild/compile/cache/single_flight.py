"""Deduplicate concurrent work: later callers with a key wait for the first caller's result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from manybuild.util import process_scope


class SingleFlight:
    """A per-key barrier. Callers that cannot use the first caller's result then run in parallel."""

    def __init__(self) -> None:
        self._completion_events: dict[str, threading.Event] = {}

    @contextmanager
    def register_caller(self, key: str) -> Iterator[Callable[[], None]]:
        """Yield a function that blocks until the first caller with `key` has exited this block."""
        caller_event = threading.Event()
        first_event = self._completion_events.setdefault(key, caller_event)

        def wait_for_first() -> None:
            if first_event is not caller_event:
                with process_scope.mark_waiting():
                    first_event.wait()

        try:
            yield wait_for_first
        finally:
            caller_event.set()
