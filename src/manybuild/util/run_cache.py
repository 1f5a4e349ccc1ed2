"""Memoize, for one run, functions whose result depends on files, the environment or the hardware.

`functools.cache` would return a stale result to a later run in the same process.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("run_cache", default=None)


@contextmanager
def open_run_cache(*, inherit: bool = False) -> Iterator[None]:
    """Open an empty cache for the block, and for the threads that inherit its context.

    With `inherit`, reuse the cache that is already open, if any.
    """
    outer_results = _results.get()
    token = _results.set(outer_results if inherit and outer_results is not None else {})
    try:
        yield
    finally:
        _results.reset(token)


def cache_per_run[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Memoize `function` inside `open_run_cache`. Outside it, every call runs `function`.

    Concurrent first calls may each run `function`, but all return the same result.
    """

    @wraps(function)
    def get_result(*args: P.args, **kwargs: P.kwargs) -> Result:
        if (results := _results.get()) is None:
            return function(*args, **kwargs)
        key = (function, args, tuple(kwargs.items()))
        if key not in results:
            results.setdefault(key, function(*args, **kwargs))
        result: Result = results[key]
        return result

    return get_result
