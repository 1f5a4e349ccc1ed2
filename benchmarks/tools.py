"""Helpers shared by the benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from platformdirs import user_cache_path

from manybuild.cache.directory import Cache

MANYBUILD_COMMAND = (sys.executable, "-m", "manybuild")


def use_benchmark_cache() -> Cache:
    """Select and return a separate cache, because benchmarks clear the compile cache."""
    cache = Cache(user_cache_path("manybuild-benchmarks"))
    os.environ["MANYBUILD_CACHE"] = str(cache.root)
    return cache


def run_manybuild(*arguments: str | Path) -> str:
    """Run manybuild with `arguments` and return its stderr. Exit if it fails."""
    result = subprocess.run([*MANYBUILD_COMMAND, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stderr


def measure_command(*command: str | Path) -> tuple[float, float]:
    """Run `command`, and return its wall time in seconds and its peak RSS in MB."""
    with tempfile.TemporaryFile() as stderr_file:
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr_file) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start_time
        if status:
            stderr_file.seek(0)
            sys.exit(f"{command} failed:\n{stderr_file.read().decode()[-2000:]}")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print(f"|{'---|' * len(titles)}", flush=True)
