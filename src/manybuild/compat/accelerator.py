"""The values of the accel axis: `cpu`, or a GPU toolkit and its version."""

import re
from enum import StrEnum
from functools import cache

from msgspec import Struct


class AcceleratorKind(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    ROCM = "rocm"

    @property
    def display_name(self) -> str:
        return "ROCm" if self is AcceleratorKind.ROCM else self.upper()


GPU_KINDS = (AcceleratorKind.CUDA, AcceleratorKind.ROCM)


class Accelerator(Struct, frozen=True):
    """A parsed value of the accel axis. `str` returns its serialized form, such as `cuda-12.8`."""

    kind: AcceleratorKind
    version: str = ""  # Empty for the CPU. Some of PyTorch's ROCm builds have a patch number.

    @staticmethod
    @cache
    def try_parse(text: str) -> Accelerator | None:
        """Parse the serialized form `text`, or return None if it is invalid."""
        if text == AcceleratorKind.CPU:
            return Accelerator(AcceleratorKind.CPU)
        match = re.fullmatch(rf"({'|'.join(GPU_KINDS)})-(\d+(?:\.\d+)*)", text)
        return Accelerator(AcceleratorKind(match[1]), match[2]) if match else None

    @staticmethod
    def parse(text: str) -> Accelerator:
        """Parse the serialized form `text`, or raise ValueError."""
        if accelerator := Accelerator.try_parse(text):
            return accelerator
        raise ValueError(f"invalid accelerator {text!r} (expected cpu, cuda-X.Y or rocm-X.Y)")

    def __str__(self) -> str:
        return f"{self.kind}-{self.version}" if self.is_gpu else str(self.kind)

    @property
    def is_gpu(self) -> bool:
        return self.kind in GPU_KINDS

    @property
    def cuda_version(self) -> str | None:
        return self.version if self.kind is AcceleratorKind.CUDA else None

    @property
    def rocm_version(self) -> str | None:
        return self.version if self.kind is AcceleratorKind.ROCM else None

    @property
    def version_info(self) -> tuple[int, ...]:
        """The components of `version`, such as (12, 8). Empty for the CPU."""
        return tuple(map(int, self.version.split("."))) if self.version else ()

    @property
    def tag(self) -> str:
        """The form in variant ids and PyTorch's local versions: `cpu`, `cu128` or `rocm6.3`."""
        if self.kind is AcceleratorKind.CUDA:
            return "cu" + self.version.replace(".", "")
        return self.kind + self.version

    def includes(self, other: Accelerator) -> bool:
        """Return whether `other` is this accelerator or a patch release of it."""
        version_prefix = other.version_info[: len(self.version_info)]
        return self.kind is other.kind and self.version_info == version_prefix

    def has_same_major(self, other: Accelerator) -> bool:
        return self.kind is other.kind and self.version_info[:1] == other.version_info[:1]


def normalize_accelerator(text: str) -> str:
    """Return the serialized form of the lowercase alias `text`: `cuda-12.8` for `cu128`."""
    text = re.sub(r"^cu(?:da)?[-_ ]?(\d\d)\.?(\d+)$", r"cuda-\1.\2", text)
    return re.sub(r"^rocm[-_ ]?(?=\d)", "rocm-", text)
