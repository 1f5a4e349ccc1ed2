"""The limit on open file descriptors (RLIMIT_NOFILE): raised for this process, not its children."""

import os
from contextlib import suppress
lazy import resource

# This process's original and raised soft limits. None until the limit is raised.
_soft_limits: tuple[int, int] | None = None


def reserve_descriptors(requested_count: int) -> int:
    """Raise the soft limit until `requested_count` more files can be open, up to the hard limit.

    Return the number of available file descriptors, which may be more or less than
    `requested_count`.
    """
    global _soft_limits
    open_count = len(os.listdir("/proc/self/fd"))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (new_limit := min(open_count + requested_count, hard_limit)) > soft_limit:
        with suppress(ValueError, OSError):  # A sandbox may deny setrlimit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
            _soft_limits = (_soft_limits[0] if _soft_limits else soft_limit, new_limit)
            soft_limit = new_limit
    return soft_limit - open_count


def restore_child_limit(pid: int) -> None:
    """Restore the original soft limit in the child `pid`, unless the child has changed it.

    select() fails on descriptors from 1,024 up, and some programs close every descriptor below
    the limit. A `preexec_fn` would also cover processes that the child forks before this call, but
    it disables vfork and is unsafe with threads.
    """
    if _soft_limits is None:
        return
    original_limit, raised_limit = _soft_limits
    with suppress(OSError):  # The child has exited, or is setuid.
        soft_limit, hard_limit = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        if soft_limit == raised_limit:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (original_limit, hard_limit))
