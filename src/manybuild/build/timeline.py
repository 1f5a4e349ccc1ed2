"""Write a build's timeline in the Chrome trace event format."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from manybuild.build.results import VariantResult
from manybuild.compile.records import CompileRecord
from manybuild.util.files import write_atomic

_VARIANTS_GROUP, _COMPILERS_GROUP = 1, 2


def write_timeline(
    path: Path,
    results: Sequence[VariantResult],
    records: Sequence[CompileRecord],
    start_time: float,
) -> None:
    """Write one row for each of `results` and for each concurrent compiler in `records`.

    Times are relative to `start_time`, which is on the monotonic clock.
    """
    events = list(_generate_trace_events(results, records, start_time))
    write_atomic(path, msgspec.json.encode({"traceEvents": events}))


def _generate_trace_events(
    results: Sequence[VariantResult], records: Sequence[CompileRecord], start_time: float
) -> Iterator[object]:
    def create_event(
        name: str, group: int, row: int, start: float, end: float, **event_args: object
    ) -> object:
        times = {"ts": round((start - start_time) * 1e6), "dur": round((end - start) * 1e6)}
        return {"ph": "X", "name": name, "pid": group, "tid": row, "args": event_args, **times}

    for group, title in ((_VARIANTS_GROUP, "variants"), (_COMPILERS_GROUP, "compilers")):
        yield {"ph": "M", "name": "process_name", "pid": group, "args": {"name": title}}
    for row, result in enumerate(results, 1):
        location = {"pid": _VARIANTS_GROUP, "tid": row}
        yield {"ph": "M", "name": "thread_name", **location, "args": {"name": result.recipe.id}}
        for step_name, start, end in result.iterate_step_spans():
            yield create_event(step_name, _VARIANTS_GROUP, row, start, end)
    row_end_times: list[float] = []
    spans = ((span, record) for record in records for span in record.spans)
    for span, record in sorted(spans, key=lambda pair: pair[0].start_time):
        start, end = span.start_time, span.start_time + span.seconds
        free_rows = (index for index, end_time in enumerate(row_end_times) if end_time <= start)
        row = next(free_rows, len(row_end_times))
        row_end_times[row : row + 1] = [end]
        details = {
            "variant": record.variant,
            "cpu": span.cpu_seconds,
            "peak": span.peak_bytes,
            "not shared": record.miss_cause or record.uncached_reason,
        }
        title = f"{record.source} {span.step}".rstrip()
        yield create_event(title, _COMPILERS_GROUP, len(results) + row + 1, start, end, **details)
