"""Map each CUDA library to the NVIDIA wheel and directory that provide it."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import msgspec

from manybuild.config.table import ConfigTable


class Distribution(ConfigTable, frozen=True):
    project: str
    directories: tuple[str, ...]  # Relative to site-packages.


class Component(ConfigTable, frozen=True, kw_only=True):
    libraries: tuple[str, ...]
    precision: int = 2
    cuda: dict[str, Distribution]  # By major version.

    def has_library(self, soname: str) -> bool:
        return any(fnmatchcase(soname, glob) for glob in self.list_soname_globs())

    def list_soname_globs(self) -> list[str]:
        return [f"{library}.so.*" for library in self.libraries]


@cache
def load_components() -> list[Component]:
    text = (Path(__file__).parent / "data/nvidia.toml").read_text(encoding="utf-8")
    return list(msgspec.convert(tomllib.loads(text)["nvidia"], dict[str, Component]).values())
