"""Verify that the cache key covers every file that a compiler process accessed."""

import os
from collections.abc import Collection

from manybuild.compile import tracer
from manybuild.compile.cache.file_hashes import require_same_content
from manybuild.compile.cache.path_lookups import PathLookups
from manybuild.compile.errors import UncacheableError
from manybuild.compile.invocation import Invocation
from manybuild.compile.trace import Trace, subtract_trace


def remove_outputs(invocation: Invocation, trace: Trace, outputs: Collection[str] = ()) -> Trace:
    """Return `trace` without the files that it wrote, which must be `outputs` or temporary."""
    make_absolute = invocation.lookup_context.make_absolute
    expected_paths = {os.path.normpath(make_absolute(path)) for path in outputs}
    inputs = {}
    for path, access in trace.items():
        if not access.kinds & tracer.WRITE:
            inputs[path] = access
            continue
        absolute_path = make_absolute(path)
        if os.path.normpath(absolute_path) not in expected_paths and os.path.exists(absolute_path):
            raise UncacheableError(f"the compiler also wrote {path}")
    return inputs


def find_source_paths(invocation: Invocation, trace: Trace) -> list[str]:
    """Return the paths by which `trace` read the source.

    If there is none, a wrapper has forwarded the call to a server, whose accesses are not traced.
    """
    source_path = os.path.normpath(invocation.call.source)
    paths = [
        path
        for path, access in trace.items()
        if access.is_file and access.kinds & tracer.READ and os.path.normpath(path) == source_path
    ]
    if not paths:
        raise UncacheableError("no traced compiler process opened the source file")
    return paths


def get_additional_lookups(
    invocation: Invocation, trace: Trace, baseline: Trace, *, repeats_preprocessing: bool
) -> PathLookups:
    """Return the lookups in a compile's `trace` that the key does not cover.

    `baseline` is the preprocessor's trace. They are checked on each cache hit. If any of them read
    a file of the project that the preprocessor did not, raise `UncacheableError`.
    """
    if repeats_preprocessing:
        find_source_paths(invocation, trace)
    for path, access in trace.items():
        if (baseline_access := baseline.get(path)) and not (
            baseline_access.is_directory and access.is_directory
        ):
            require_same_content(path, baseline_access.version, access.version)
    additional_accesses = subtract_trace(trace, baseline) if repeats_preprocessing else trace
    variant_directory = f"{invocation.variant.directory}/"
    for path, access in additional_accesses.items():
        was_read = path in baseline and baseline[path].kinds & tracer.READ
        if access.is_file and access.kinds & (tracer.READ | tracer.EXECUTE) and not was_read:
            real_path = os.path.realpath(invocation.lookup_context.make_absolute(path))
            if real_path.startswith(variant_directory):
                raise UncacheableError(f"the compiler read {path}, which the preprocessor did not")
    return invocation.lookup_context.record_lookups(additional_accesses, baseline)
