"""A timer that terminates the process even while a C function holds the GIL. Linux only.

A Python signal handler requires the GIL, and a signal's default action or faulthandler's watchdog
cannot set the exit status. See timer_create(2) and sigevent(3type).
"""

import ctypes
import time

_SIGEV_THREAD = 2


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal_number", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("attributes_and_padding", ctypes.c_byte * 40),
    )


class ExitTimer:
    def __init__(self, exit_code: int) -> None:
        """Create a timer that exits with `exit_code`. Raise `OSError` if timer_create fails."""
        # PyDLL calls do not release the GIL.
        self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = _SignalEvent(
            value=exit_code,
            notify=_SIGEV_THREAD,
            function=ctypes.cast(self._library["_exit"], ctypes.c_void_p),
        )
        pointers = ctypes.byref(event), ctypes.byref(self._id)
        if self._library.timer_create(time.CLOCK_MONOTONIC, *pointers):
            raise OSError(ctypes.get_errno(), "timer_create failed")

    def start(self, seconds: int) -> None:
        """Call `_exit(exit_code)` in a new thread after `seconds`."""
        itimerspec = (ctypes.c_long * 4)(0, 0, seconds, 0)
        self._library.timer_settime(self._id, 0, itimerspec, None)
