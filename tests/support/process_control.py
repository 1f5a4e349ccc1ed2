"""Start a real build, wait for it to reach a known state, and inspect its processes."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil


def wait_until(condition, running_process=None):
    deadline = time.monotonic() + 900
    while not (result := condition()):
        assert time.monotonic() < deadline
        assert running_process is None or running_process.poll() is None, (
            running_process.communicate()
        )
        time.sleep(0.05)
    return result


def find_processes(substring):
    """Return the command line of each process that has `substring` in it."""
    lines = (
        " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])
    )
    return [line for line in lines if substring in line]


@contextmanager
def start_build(project, *arguments):
    command = [sys.executable, "-m", "manybuild", "build", project.directory, *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def log_contains(log_path, text):
    return log_path.exists() and text in log_path.read_text()
