"""`--verbose`: print manybuild's log records to stderr."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from manybuild.util.redaction import strip_url_credentials


class _StderrHandler(logging.Handler):
    """Write to the current `sys.stderr`, which the live progress display replaces with a proxy."""

    def __init__(self) -> None:
        super().__init__()
        self._start_time = time.time()

    def emit(self, record: logging.LogRecord) -> None:
        elapsed_seconds = record.created - self._start_time
        module = record.name.removeprefix("manybuild.")
        try:
            message = strip_url_credentials(self.format(record))
            sys.stderr.write(f"[{elapsed_seconds:7.2f}] {module}: {message}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


@contextmanager
def log_to_stderr(verbosity: int) -> Iterator[None]:
    """Print INFO records if `verbosity` is 1, and DEBUG records too if it is higher."""
    logger, handler = logging.getLogger("manybuild"), _StderrHandler()
    previous_level = logger.level
    if verbosity:
        logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
