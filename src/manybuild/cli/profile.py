"""`build --profile`: report compile times, memory use and cache misses."""

from collections.abc import Callable, Sequence
from typing import Any

from manybuild import api
from manybuild.cli.formatting import (
    format_count,
    format_duration,
    format_size,
    format_table,
    print_note,
)
from manybuild.errors import format_truncated_list

_TOP_RECORD_COUNT = 5

type _Records = Sequence[api.CompileRecord]


def print_profile(profile: api.BuildProfile, build_seconds: float) -> None:
    records, job_count = profile.records, profile.job_count
    utilization = sum(record.cpu_seconds for record in records) / job_count / build_seconds
    sections = [
        f"\nCompilers and linkers took {_format_cpu_time(records)} of CPU, "
        f"{utilization:.0%} of {format_count(job_count, 'job')}",
        _format_top_records("slowest", records, lambda r: r.cpu_seconds),
        _format_top_records("largest", records, lambda r: (r.peak_bytes, r.object_size)),
        _format_cache_misses(records),
        _format_uncached_records(records),
        f"Open {profile.timeline_path} at ui.perfetto.dev for the timeline.",
    ]
    print_note("\n\n".join(filter(None, sections)))


def _format_cpu_time(records: _Records) -> str:
    return format_duration(sum(record.cpu_seconds for record in records))


def _format_top_records(
    title: str, records: _Records, sort_key: Callable[[api.CompileRecord], Any]
) -> str:
    rows = [
        (
            record.source,
            record.variant,
            format_duration(record.cpu_seconds),
            format_size(record.peak_bytes) if record.peak_bytes else "-",
            format_size(record.object_size),
        )
        for record in sorted(records, key=sort_key, reverse=True)[:_TOP_RECORD_COUNT]
    ]
    return format_table([(title, "variant", "CPU", "memory", "object"), *rows])


def _format_cache_misses(records: _Records) -> str:
    records_by_cause: dict[tuple[str, str, str], list[api.CompileRecord]] = {}
    for record in records:
        if record.miss_cause:
            key = (record.variant, record.compared_variant, record.miss_cause)
            records_by_cause.setdefault(key, []).append(record)
    rows = [
        (variant, other_variant, format_count(len(group), "file"), _format_cpu_time(group), cause)
        for (variant, other_variant, cause), group in sorted(records_by_cause.items())
    ]
    header = ("compiled again by", "after", "files", "CPU", "because of")
    return format_table([header, *rows]) if rows else ""


def _format_uncached_records(records: _Records) -> str:
    records_by_reason: dict[str, list[api.CompileRecord]] = {}
    for record in records:
        if record.uncached_reason:
            records_by_reason.setdefault(record.uncached_reason, []).append(record)
    rows = [
        (
            format_truncated_list((record.source for record in group), 2),
            _format_cpu_time(group),
            reason,
        )
        for reason, group in sorted(records_by_reason.items())
    ]
    return format_table([("not cached", "CPU", "because"), *rows]) if rows else ""
