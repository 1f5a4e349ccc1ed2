"""Find and kill a command's descendants, including daemonized ones.

Run as a script, this is the reaper: it outlives manybuild, even after SIGKILL, and kills the orphan
processes. It runs under `python -IS`, which cannot import psutil, and psutil's scan would also make
Ctrl-C slower, so this module reads /proc itself.

The script's argument is MARKER. It reads "+SESSION" and "-SESSION" lines from standard input, and
"0" to finish.
"""

import errno
import os
import sys
import time

# Its value is "DIRECTORY TOKEN.COMMAND;<CANCELLATION>...": the project's build directory, the token
# of the manybuild process, the command number, and an ID for each active cancellation.
MARKER_ENV_VAR = "MANYBUILD_STARTED_BY"
_SIGKILL = 9
# Attempts are 10 ms apart. A process blocked on an unresponsive file server cannot be killed.
_MAX_KILL_ATTEMPTS = 500


def read_proc_file(pid: int, name: str) -> bytes:
    try:
        # A file object makes twice the system calls, and each may have to wait for the GIL.
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return b""  # The process has exited, or belongs to another user.


def find_processes(sessions: set[int], marker: str = "") -> dict[int, int]:
    """Map each live process that matches, or descends from a match, to its parent PID.

    A process matches if it is in one of `sessions`, or if its `MARKER_ENV_VAR` contains `marker`.
    No single criterion is sufficient: a daemon starts a new session and is reparented, and Bazel
    runs each action in a new session with an empty environment.
    """
    parent_pids, matching_pids = {}, set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        stat_fields = read_proc_file(pid, "stat").rpartition(b")")[2].split()
        if not stat_fields or stat_fields[0] in b"ZX" or pid == os.getpid():
            continue
        parent_pids[pid] = int(stat_fields[1])
        if int(stat_fields[3]) in sessions or (marker and os.fsencode(marker) in _read_marker(pid)):
            matching_pids.add(pid)
    while (
        child_pids := {pid for pid, parent in parent_pids.items() if parent in matching_pids}
        - matching_pids
    ):
        matching_pids |= child_pids
    return {pid: parent_pids[pid] for pid in matching_pids}


def _read_marker(pid: int) -> bytes:
    environ = b"\0" + read_proc_file(pid, "environ")
    return environ.partition(f"\0{MARKER_ENV_VAR}".encode())[2].partition(b"\0")[0]


def kill_processes(sessions: set[int], marker: str = "") -> None:
    """Kill the processes that match `sessions` or `marker`, and wait until they exit.

    Children that those processes start during this call are also killed.
    """
    unkillable_pids: set[int] = set()
    for _ in range(_MAX_KILL_ATTEMPTS):
        try:
            if not (live_pids := find_processes(sessions, marker).keys() - unkillable_pids):
                return
        except OSError:
            # No file descriptor is available to read /proc. Killing the process groups releases
            # descriptors.
            _kill_process_groups(sessions)
            live_pids = set()
        for pid in live_pids:
            try:
                os.kill(pid, _SIGKILL)
            except ProcessLookupError, PermissionError:
                unkillable_pids.add(pid)
        time.sleep(0.01)


def _kill_process_groups(group_ids: set[int]) -> None:
    for group_id in group_ids:
        try:
            os.killpg(group_id, _SIGKILL)
        except ProcessLookupError, PermissionError:
            continue


def _run_reaper(marker: str) -> None:
    sessions: set[int] = set()
    for session in iter(lambda: int(sys.stdin.buffer.readline() or 0), 0):
        if session > 0:
            sessions.add(session)
        else:
            sessions.discard(-session)
    kill_processes(sessions, marker)


if __name__ == "__main__":
    _run_reaper(sys.argv[1])
