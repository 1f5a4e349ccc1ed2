"""The memory and CPU time of each task's previous run, for scheduling and memory reservation."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from manybuild.util.files import hash_value, write_atomic

_BASE_MEMORY_BYTES = 64 << 20  # Memory to compile a small file.


class TaskCost(Struct, frozen=True, array_like=True):
    memory_bytes: float
    cpu_seconds: float


def estimate_cost(text_size: int) -> TaskCost:
    """Estimate the cost of compiling a preprocessed text of `text_size` bytes."""
    return TaskCost(_BASE_MEMORY_BYTES + 100 * text_size, text_size / 1e6)


class CostHistory:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _get_path(self, task_key: object) -> Path:
        return self._directory / hash_value(ascii(task_key))[:32]

    def get_cost(self, task_key: object) -> TaskCost | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._get_path(task_key).read_bytes(), type=TaskCost)
        return None

    def record_cost(self, task_key: object, cost: TaskCost) -> None:
        if cost.memory_bytes > 2 * _BASE_MEMORY_BYTES or cost.cpu_seconds > 1:
            write_atomic(self._get_path(task_key), msgspec.json.encode(cost))
