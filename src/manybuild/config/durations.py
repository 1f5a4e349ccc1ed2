"""Human-readable durations: `90m`, `1h 30m`, `2 hours`, or a number of seconds."""

import re
from typing import Annotated

from msgspec import Meta

_COMPONENT_PATTERN = (
    r"(\d{1,9}(?:\.\d+)?)\s?(d(?:ays?)?|h(?:ours?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s?"
)
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}

Duration = (
    Annotated[str, Meta(pattern=rf"^(?=.*[1-9])(?:{_COMPONENT_PATTERN})+$")]
    | Annotated[int, Meta(ge=1, le=10**9)]
)


def parse_duration(duration: str | int) -> float:
    """Convert `duration` to seconds."""
    if isinstance(duration, int):
        return duration
    return sum(
        float(number) * _SECONDS_PER_UNIT[unit[0]]
        for number, unit in re.findall(_COMPONENT_PATTERN, duration)
    )
