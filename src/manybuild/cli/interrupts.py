"""Handlers for SIGINT and SIGTERM that terminate the process even if its cleanup blocks."""

import atexit
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

lazy from manybuild.util import process
lazy from manybuild.util.exit_timer import ExitTimer

EXIT_CODE = 128 + signal.SIGINT
_BLOCKED_EXIT_TIMEOUT_SECONDS = 10
_SHOW_CURSOR = b"\x1b[?25h"  # The progress display hides it.
# After each system call, a thread waits this long for each busy thread that holds the GIL.
_SWITCH_INTERVAL_SECONDS = 0.0001

_cleanup_timeout_seconds = 10
_exit_timer: ExitTimer | None = None


def install_handlers() -> None:
    atexit.register(_skip_finalization)  # Registered first, so it runs last.
    signal.signal(signal.SIGTERM, _handle_interrupt)
    # A shell starts a background command with SIGINT ignored.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, _handle_interrupt)


def set_cleanup_timeout(seconds: int) -> None:
    """Set the timeout, in `seconds`, from the first interrupt to a forced exit.

    If a C function holds the GIL at that time, the process exits one second later regardless.
    """
    global _cleanup_timeout_seconds, _exit_timer
    _cleanup_timeout_seconds = seconds
    with suppress(OSError):  # Without POSIX timers, the exit waits for the GIL.
        _exit_timer = ExitTimer(EXIT_CODE)


def _handle_interrupt(_number: int, _frame: FrameType | None) -> None:
    if signal.signal(signal.SIGALRM, _force_exit) is not _force_exit:  # The first interrupt.
        signal.alarm(_cleanup_timeout_seconds)
        if _exit_timer:
            _exit_timer.start(_cleanup_timeout_seconds + 1)
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        if os.isatty(2):  # Restore the cursor here, since the exit timer runs no Python code.
            with suppress(OSError):
                os.write(2, _SHOW_CURSOR)
    raise KeyboardInterrupt


def _skip_finalization() -> None:
    """Exit at once after an interrupt: finalization resets handlers, so SIGALRM would be fatal."""
    if signal.getsignal(signal.SIGALRM) is _force_exit:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(EXIT_CODE)


def _force_exit(_number: int, _frame: FrameType | None) -> None:
    """Exit without joining threads. This is safe: persistent files are written atomically."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_BLOCKED_EXIT_TIMEOUT_SECONDS)  # In case stderr blocks too.
    try:
        process.suspend_all()
        with suppress(OSError):
            os.write(2, b"interrupted\n")
    finally:
        os._exit(EXIT_CODE)
