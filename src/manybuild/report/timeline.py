"""The start time and duration of each variant's steps, on one time axis for all hosts and runs."""

import heapq
from collections.abc import Iterable

from msgspec import Struct

from manybuild.artifacts.build_record import StepRecord
from manybuild.report.results import VariantReport

_MAX_IDLE_SECONDS = 5.0
_MAX_ROWS = 30  # With more variants than this, those that did not overlap share a row.


class TimelineBar(Struct, frozen=True, kw_only=True):
    result: VariantReport
    start: float  # Seconds into the timeline.
    seconds: float
    steps: list[StepRecord]


class Timeline(Struct, frozen=True, kw_only=True):
    rows: list[list[TimelineBar]]
    is_compact: bool
    seconds: float
    gap_offsets: list[float]  # The offsets at which idle periods were removed.
    end_time: float  # Unix time.


def create_timeline(results: Iterable[VariantReport]) -> Timeline | None:
    """Return the timeline of `results` with idle periods removed, or None if none has steps.

    Otherwise the gap after an earlier run would dominate the time axis.
    """
    timed_results = [(r, r.record.steps) for r in results if r.record and r.record.steps]
    if not timed_results:
        return None
    timed_results.sort(key=lambda entry: entry[1][0].start_time)
    origin = latest_end_time = timed_results[0][1][0].start_time
    bars, gap_offsets = [], []
    for result, steps in timed_results:
        start_time, end_time = steps[0].start_time, steps[-1].start_time + steps[-1].seconds
        if start_time - latest_end_time > _MAX_IDLE_SECONDS:
            origin += start_time - latest_end_time
            gap_offsets.append(start_time - origin)
        bars.append(
            TimelineBar(
                result=result, start=start_time - origin, seconds=end_time - start_time, steps=steps
            )
        )
        latest_end_time = max(latest_end_time, end_time)
    is_compact = len(bars) > _MAX_ROWS
    return Timeline(
        rows=_pack_bars(bars) if is_compact else [[bar] for bar in bars],
        is_compact=is_compact,
        seconds=max(latest_end_time - origin, 0.001),
        gap_offsets=gap_offsets,
        end_time=latest_end_time,
    )


def _pack_bars(bars: list[TimelineBar]) -> list[list[TimelineBar]]:
    rows: list[list[TimelineBar]] = []
    row_end_times: list[tuple[float, int]] = []  # A heap of each row's end time and index.
    for bar in bars:
        if row_end_times and row_end_times[0][0] <= bar.start:
            _, row = heapq.heappop(row_end_times)
        else:
            row = len(rows)
            rows.append([])
        rows[row].append(bar)
        heapq.heappush(row_end_times, (bar.start + bar.seconds, row))
    return rows
