"""Runs with more compiler calls than file descriptors, and runs that have none left."""

import fcntl
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.faults import (
    PAUSE_COMMAND,
    is_process_alive,
    start_manybuild,
    wait_for_pids,
    wait_until,
    write_library_project,
)

OPEN_FILE_LIMIT = 200
CALLS_PER_VARIANT = 110
# Each compiler blocks until the test unlocks $MARKS/lock, so all calls are pending at once.
PARALLEL_BUILD_SCRIPT = f"""
    : > empty.s
    for index in $(seq {CALLS_PER_VARIANT}); do
        $CC -wrapper "flock,-s,$MARKS/lock" -c empty.s -o $index.o & echo $! >> "$MARKS/pids"
    done
    wait
    ls [0-9]*.o | wc -l >> "$MARKS/object-counts"
    ulimit -Sn >> "$MARKS/soft-limits"
    mkdir "$MANYBUILD_PREFIX/lib"
    $CC -shared -fPIC core.c -o "$MANYBUILD_PREFIX/lib/libtiny.so"
"""


@contextmanager
def start_limited_build(project, ulimit_option, *arguments):
    shell = ["sh", "-c", f'ulimit {ulimit_option} {OPEN_FILE_LIMIT} && exec "$@"', "sh"]
    command = [*shell, sys.executable, "-m", "manybuild", "build", project.directory, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as build_process:
        try:
            yield build_process
        finally:
            build_process.kill()


def has_socket(pid):
    with suppress(FileNotFoundError):  # A descriptor was closed after it was listed.
        return any("socket:" in str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir())
    return False


def exhaust_descriptors(pid):
    """Make every further open() in `pid` fail with EMFILE. Returns the previous limits."""
    hard_limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]
    return resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, hard_limit))


@pytest.mark.parametrize("ulimit_option", ["-Sn", "-n"], ids=["soft", "hard"])
def test_calls_exceeding_descriptor_limit_succeed(project_with_toolchains, ulimit_option):
    marker_directory = write_library_project(
        project_with_toolchains, extra_config='matrix.kind = ["a", "b"]'
    )
    project_with_toolchains.write_files({"build.sh": PARALLEL_BUILD_SCRIPT})
    with (marker_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with start_limited_build(
            project_with_toolchains, ulimit_option, "--jobs=8"
        ) as build_process:
            for pid in wait_for_pids(marker_directory / "pids", 2 * CALLS_PER_VARIANT):
                wait_until(lambda pid=pid: has_socket(pid))
            fcntl.flock(lock, fcntl.LOCK_UN)
            stderr = build_process.communicate()[1]
    assert build_process.returncode == 0, stderr
    assert (marker_directory / "object-counts").read_text().split() == [str(CALLS_PER_VARIANT)] * 2
    assert (marker_directory / "soft-limits").read_text().split() == [str(OPEN_FILE_LIMIT)] * 2


def test_sigterm_kills_build_without_free_descriptors(project_with_toolchains):
    marker_directory = write_library_project(project_with_toolchains, PAUSE_COMMAND)
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        (build_pid,) = wait_for_pids(marker_directory / "pids", 1)
        exhaust_descriptors(build_process.pid)
        build_process.send_signal(signal.SIGTERM)
        build_process.communicate()
    assert build_process.returncode != 0
    wait_until(lambda: not is_process_alive(build_pid))


def test_persistent_accept_failure_fails_variant(project_with_toolchains):
    probe = (
        f'{PAUSE_COMMAND}; $CC -c core.c 2> "$MARKS/stderr" || true; rm "$MARKS/go"; '
        f"{PAUSE_COMMAND}"
    )
    marker_directory = write_library_project(project_with_toolchains, probe)
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        wait_for_pids(marker_directory / "pids", 1)
        limits = exhaust_descriptors(build_process.pid)
        (marker_directory / "go").touch()
        wait_for_pids(marker_directory / "pids", 2)
        resource.prlimit(build_process.pid, resource.RLIMIT_NOFILE, limits)
        (marker_directory / "go").touch()
        build_process.communicate()
    assert build_process.returncode == 1
    assert "the compile server closed the connection" in (marker_directory / "stderr").read_text()
    log = next(project_with_toolchains.directory.glob("dist/logs/*.log")).read_text()
    assert "the compile server cannot accept calls: [Errno 24] Too many open files" in log
