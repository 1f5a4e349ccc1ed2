"""Human-readable sizes: `100 MB`, `1.5 GiB`, or a number of bytes."""

import re
from typing import Annotated

from msgspec import Meta

_SIZE_PATTERN = r"^\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgtKMGT])([iI]?))?[bB]?\s*$"

Size = Annotated[str, Meta(pattern=_SIZE_PATTERN)] | Annotated[int, Meta(ge=1)]


def parse_size(size: str | int) -> int:
    """Convert `size` to bytes. Raise `ValueError` if it is malformed."""
    match = re.match(_SIZE_PATTERN, str(size))
    if not match:
        raise ValueError(size)
    exponent = " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** exponent)
