"""The files that a compiler run accessed, as reported by `tracer.py`."""

import marshal
import os
import re
import stat
from collections.abc import Collection, Iterable

from msgspec import Struct, structs

from manybuild.compile.cache.file_hashes import get_mode
from manybuild.compile.errors import UncacheableError
from manybuild.compile.tracer import FileVersion

# Paths that libc, the shell and the compiler drivers read to inspect the host. Including them in a
# key would prevent hosts from sharing cached objects.
_HOST_RUNTIME_PATH = re.compile(
    r"/dev/(null|tty|u?random)|/sys/(devices/system|fs/cgroup|kernel/mm)/.*"
    r"|/proc/(meminfo|stat|sys/.*|filesystems|mounts|(self|\d+)/(cwd|exe|fd|maps|stat\w*|cgroup|mount\w*))"
    r"|/etc/(localtime|nsswitch\.conf|passwd|\w+[-_](release|version))|/usr/lib/os-release"
    r"|/usr/(lib|lib64|share)/(locale|zoneinfo)(/.*)?|/usr/lib.*/gconv/.*|(/usr)?/bin/sh"
)


class PathAccess(Struct, frozen=True):
    """All accesses of one path."""

    kinds: int  # A combination of the constants in `tracer`.
    count: int
    version: FileVersion | None  # At the first access; None if the path did not exist.

    @property
    def is_directory(self) -> bool:
        return bool(self.version and stat.S_ISDIR(get_mode(self.version)))

    @property
    def is_file(self) -> bool:
        return bool(self.version) and not self.is_directory


type Trace = dict[str, PathAccess]  # By path as the compiler passed it, in order of first access.


def parse_trace_report(report: bytes, ignored_paths: Collection[str]) -> Trace:
    """Return the trace in `report`, without `ignored_paths` and the host's runtime files."""
    error, accesses = marshal.loads(report) if report else ("the tracer wrote no report", {})
    if error:
        raise UncacheableError(f"the compiler's file accesses cannot be traced: {error}")
    decoded_accesses = ((os.fsdecode(path), access) for path, access in accesses.items())
    return {
        path: PathAccess(*access)
        for path, access in decoded_accesses
        if path and path not in ignored_paths and not _HOST_RUNTIME_PATH.fullmatch(path)
    }


def merge_traces(traces: Iterable[Trace]) -> Trace:
    """Return the union of `traces`. Each path has the `version` of its first access."""
    merged_trace: Trace = {}
    for trace in traces:
        for path, access in trace.items():
            first_access = merged_trace.setdefault(path, access)
            if access.kinds & ~first_access.kinds:
                merged_trace[path] = structs.replace(
                    first_access, kinds=first_access.kinds | access.kinds
                )
    return merged_trace


def subtract_trace(trace: Trace, baseline: Trace) -> Trace:
    """Return the paths that `trace` accessed more often than `baseline`, or with other `kinds`."""
    return {
        path: access
        for path, access in trace.items()
        if not (baseline_access := baseline.get(path))
        or access.count > baseline_access.count
        or access.kinds & ~baseline_access.kinds
    }
