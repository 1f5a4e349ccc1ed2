"""The capabilities of each CUDA, ROCm, torch and Python release: bundled data and `[facts]`."""

import datetime
import re
import tomllib
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import msgspec

from manybuild.config.model import Config
from manybuild.config.table import ConfigTable
from manybuild.errors import UsageError, format_suggestion


class CudaRelease(ConfigTable, frozen=True):
    gpu_archs: tuple[str, ...]
    max_gcc: int
    max_clang: int | None = None
    max_cxx_standard: int | None = None
    driver: str | None = None
    min_driver: str | None = msgspec.field(name="least-driver", default=None)
    source: str = ""


class PythonRelease(ConfigTable, frozen=True):
    released: datetime.date | None = None
    end_of_life: datetime.date | None = None
    free_threaded: bool = True
    source: str = ""


class RocmRelease(ConfigTable, frozen=True):
    gpu_archs: tuple[str, ...]
    source: str = ""


class TorchRelease(ConfigTable, frozen=True):
    python: tuple[str, ...]
    builds: dict[str, Literal["cxx11", "pre-cxx11"]]
    pypi: str = ""
    index_only_python: tuple[str, ...] = ()
    aarch64_builds: dict[str, Literal["cxx11", "pre-cxx11"]] = msgspec.field(default_factory=dict)
    aarch64_pypi: str = ""
    cxx_standard: int = 17
    gpu_archs: tuple[str, ...] = ()
    source: str = ""


_TABLE_NAMES = ("cuda", "rocm", "torch", "python")


class ReleaseDatabase:
    """Release data by product and version. Each table is loaded on first access."""

    def __init__(self, config: Config) -> None:
        self._config = config
        for table_name in config.facts:
            if table_name not in _TABLE_NAMES:
                key = f"facts.{table_name}"
                raise UsageError(
                    f"unknown key {key}",
                    config.format_setting(key),
                    format_suggestion(table_name, _TABLE_NAMES),
                )
            getattr(self, table_name)

    @cached_property
    def cuda(self) -> dict[str, CudaRelease]:
        return self._load_table("cuda", CudaRelease)

    @cached_property
    def python(self) -> dict[str, PythonRelease]:
        return self._load_table("python", PythonRelease)

    @cached_property
    def rocm(self) -> dict[str, RocmRelease]:
        return self._load_table("rocm", RocmRelease)

    @cached_property
    def torch(self) -> dict[str, TorchRelease]:
        return self._load_table("torch", TorchRelease)

    def _load_table[Release: ConfigTable](
        self, table_name: str, release_type: type[Release]
    ) -> dict[str, Release]:
        text = (Path(__file__).parent / "data" / f"{table_name}.toml").read_text(encoding="utf-8")
        entries = tomllib.loads(text)[table_name]
        table = {
            version: msgspec.convert(entry, release_type) for version, entry in entries.items()
        }
        key = f"facts.{table_name}"
        version_pattern = r"\d+\.\d+\.\d+" if table_name == "torch" else r"\d+\.\d+"
        try:
            overrides = msgspec.convert(
                self._config.facts.get(table_name, {}), dict[str, dict[str, object]]
            )
            for version, entry in overrides.items():
                key = f'facts.{table_name}."{version}"'
                if not re.fullmatch(version_pattern, version):
                    raise msgspec.ValidationError(
                        f'write a version in quotes, like "{[*entries][-1]}"'
                    )
                table[version] = msgspec.convert(entries.get(version, {}) | entry, release_type)
        except msgspec.ValidationError as error:
            keys = ", ".join(field.encode_name for field in msgspec.structs.fields(release_type))
            raise UsageError(
                f"{key}: {error}", self._config.format_setting(key), f"Valid keys: {keys}."
            ) from None
        return table


@cache
def load_default_releases() -> ReleaseDatabase:
    """Return the bundled release database, without any project's `[facts]`."""
    return ReleaseDatabase(Config(file="", matrices=(), layers=(), facts={}))


def parse_version(version: str) -> tuple[int, ...]:
    """Parse `version` into a comparable tuple, ignoring a suffix as in `3.14t` and `9.0a`."""
    return tuple(int(part) for part in version.rstrip("taf").split("."))
