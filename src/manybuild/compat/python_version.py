"""The values of the python axis: a CPython minor version, optionally free-threaded."""

import re
from functools import cache

from msgspec import Struct


class PythonVersion(Struct, frozen=True):
    """A parsed value of the python axis. `str` returns its serialized form, such as `3.14t`."""

    major: int
    minor: int
    is_free_threaded: bool = False

    @staticmethod
    @cache
    def try_parse(text: str) -> PythonVersion | None:
        """Parse the serialized form `text`, or return None if it is invalid."""
        match = re.fullmatch(r"([1-9][0-9]?)\.(0|[1-9][0-9]{0,3})(t?)", text)
        return PythonVersion(int(match[1]), int(match[2]), bool(match[3])) if match else None

    @staticmethod
    def parse(text: str) -> PythonVersion:
        """Parse the serialized form `text`, or raise ValueError."""
        if version := PythonVersion.try_parse(text):
            return version
        raise ValueError(f"invalid Python version {text!r} (expected X.Y or X.Yt)")

    def __str__(self) -> str:
        return self.release + self._abi_flags

    @property
    def _abi_flags(self) -> str:
        return "t" if self.is_free_threaded else ""

    @property
    def release(self) -> str:
        """The version without the free-threading suffix, such as `3.14`."""
        return f"{self.major}.{self.minor}"

    @property
    def version_info(self) -> tuple[int, int]:
        return self.major, self.minor

    @property
    def interpreter_tag(self) -> str:
        """The wheel's Python tag, such as `cp314`."""
        return f"cp{self.major}{self.minor}"

    @property
    def abi_tag(self) -> str:
        """The wheel's ABI tag, such as `cp314t`. It is also the form in variant ids."""
        return self.interpreter_tag + self._abi_flags

    @property
    def conda_tag(self) -> str:
        """The start of a conda package's build string, such as `py314t`."""
        return f"py{self.major}{self.minor}{self._abi_flags}"

    @property
    def reuse_sort_key(self) -> tuple[bool, int, int]:
        """A key that sorts first the version whose wheel can support the most other versions."""
        return self.is_free_threaded, self.major, self.minor


def parse_tag_minor(interpreter_tag: str) -> int | None:
    """Return 12 for the `interpreter_tag` cp312, or None for a tag of another form, such as py3."""
    match = re.fullmatch(r"cp3(\d+)", interpreter_tag)
    return int(match[1]) if match else None


def normalize_python_version(text: str) -> str:
    """Return the serialized form of the lowercase alias `text`: `3.12` for `cp312`."""
    return re.sub(r"^(?:cp|py|python)-?(3)\.?(?=\d)", r"\1.", text)
