"""The cores, memory and file descriptors available to this process."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

lazy import psutil

from manybuild.compile.job_pool import get_variant_concurrency
from manybuild.util.descriptor_limit import reserve_descriptors

_CGROUP_ROOT = Path("/sys/fs/cgroup")

# The maximum number of file descriptors that each consumer has open at once.
_BASE_DESCRIPTORS = 96  # Locks, downloads, and the pipes of processes that are being spawned.
_DESCRIPTORS_PER_VARIANT = 4  # The build's output pipe, the log, a lock and a file being copied.
_DESCRIPTORS_PER_JOB = 3  # The connection to the compiler's parent, and files in /proc.
_DESCRIPTORS_PER_CALL = 3  # The client's socket, and files that are being hashed or restored.
_EXTRA_CALLS_PER_VARIANT = 4  # A build's concurrent compiler calls in excess of the job count.


class Concurrency(NamedTuple):
    job_count: int
    max_calls: int  # Compiler calls that the server handles at once, running or waiting for a job.


def reserve_concurrency(requested_job_count: int) -> Concurrency:
    """Raise the open-file limit for `requested_job_count` jobs, and return the allowed concurrency.

    A low hard limit reduces `max_calls` first, and `job_count` only if there would be fewer calls
    than jobs.
    """
    variant_count = get_variant_concurrency(requested_job_count)
    fixed_count = _BASE_DESCRIPTORS + variant_count * _DESCRIPTORS_PER_VARIANT
    call_count = variant_count * (requested_job_count + _EXTRA_CALLS_PER_VARIANT)
    compile_count = requested_job_count * _DESCRIPTORS_PER_JOB + call_count * _DESCRIPTORS_PER_CALL
    available_count = reserve_descriptors(fixed_count + compile_count) - fixed_count
    max_jobs = available_count // (_DESCRIPTORS_PER_JOB + _DESCRIPTORS_PER_CALL)
    job_count = max(1, min(requested_job_count, max_jobs))
    max_calls = (available_count - job_count * _DESCRIPTORS_PER_JOB) // _DESCRIPTORS_PER_CALL
    return Concurrency(job_count, max(job_count + 1, max_calls))


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup for `controller` and its ancestors, for cgroup v2 and v1.

    A limit on any of them applies.
    """
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(name.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / path for path in (cgroup, *cgroup.parents))


def _read_cgroup_values(cgroup: Path, *filenames: str) -> list[int]:
    with suppress(OSError, ValueError):  # No such file, or a limit of "max".
        return [
            int(token)
            for filename in filenames
            for token in (cgroup / filename).read_text().split()
        ]
    return []


def get_usable_core_count() -> int:
    core_count = len(os.sched_getaffinity(0))
    for cgroup in _list_cgroups("cpu"):
        quota = _read_cgroup_values(cgroup, "cpu.max") or _read_cgroup_values(
            cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            core_count = min(core_count, math.ceil(quota[0] / quota[1]))
    return core_count


def get_usable_memory() -> int:
    """Return the memory available to compilers in bytes, excluding a reserve for build tools."""
    limits = [
        limit
        for cgroup in _list_cgroups("memory")
        for filename in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _read_cgroup_values(cgroup, filename)
    ]
    return int(0.85 * min([psutil.virtual_memory().available, *limits]))
