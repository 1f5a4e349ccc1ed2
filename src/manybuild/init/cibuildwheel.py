"""Resolve a cibuildwheel configuration for one Linux build, as cibuildwheel does."""

import re
import shlex
from fnmatch import fnmatchcase
from typing import Any

import bracex

from manybuild.compat.python_version import PythonVersion
from manybuild.config.load import read_toml
from manybuild.errors import UsageError
from manybuild.init.project_scan import ProjectScan
from manybuild.plan.axes import ARCHS

_COMMAND_OPTIONS = (
    "before-all",
    "before-build",
    "before-test",
    "test-command",
    "repair-wheel-command",
)
_ENVIRONMENT_OPTIONS = ("environment", "test-environment")
_OTHER_PLATFORMS = ("macos", "windows", "ios", "android", "pyodide")


class CibuildwheelOptions:
    """A project's cibuildwheel options. Each is a list of commands or tokens, or a table."""

    def __init__(self, table: dict[str, Any], host_arch: str) -> None:
        self._layers = [table, table.get("linux", {})]
        self._overrides = table.get("overrides", [])
        self.base_options = _merge_layers(self._layers)
        self.explicit_archs = [
            arch
            for arch in self.base_options.get("archs", [])
            if not arch.startswith(("auto", "native"))
        ]
        archs = [arch for arch in ARCHS if {arch, "all"}.intersection(self.explicit_archs)]
        if not archs or self.explicit_archs != self.base_options["archs"]:
            archs = list(dict.fromkeys([host_arch, *archs]))
        self.archs = archs

    def selects_python(self, python_version: str) -> bool:
        return any(self.selects_build(python_version, arch) for arch in self.archs)

    def selects_build(self, python_version: str, arch: str) -> bool:
        build_patterns, skip_patterns = (
            self.base_options.get("build") or ["*"],
            self.base_options.get("skip", []),
        )
        return matches_selector(build_patterns, python_version, arch) and not matches_selector(
            skip_patterns, python_version, arch
        )

    def names_python_explicitly(self, python_version: str) -> bool:
        """Return whether the `build` option selects `python_version` by name, not by a wildcard."""
        patterns = _expand_selectors(self.base_options.get("build", []))
        return any(
            re.match(rf"{PythonVersion.parse(python_version).abi_tag}(?![\dt])", pattern)
            for pattern in patterns
        )

    def enables_free_threading(self) -> bool:
        enabled = {"cpython-freethreading", "all"}.intersection(self.base_options.get("enable", []))
        return bool(enabled or self.base_options.get("free-threaded-support") == ["True"])

    def resolve_for_build(self, python_version: str, arch: str) -> dict[str, Any]:
        overrides = [
            override
            for override in self._overrides
            if matches_selector(
                _normalize_option("select", override["select"]), python_version, arch
            )
        ]
        return _merge_layers([*self._layers, *overrides])


def read_cibuildwheel_options(scan: ProjectScan, host_arch: str) -> CibuildwheelOptions | None:
    documents = [scan.pyproject]
    for name in ("cibuildwheel.toml", ".cibuildwheel.toml"):
        if (scan.directory / name).is_file():
            documents.insert(0, read_toml(scan.directory / name))
    try:
        tables = (document.get("tool", {}).get("cibuildwheel") for document in documents)
        if (table := next(filter(None, tables), None)) is None:
            return None
        options = CibuildwheelOptions(table, host_arch)
        # Evaluate each override now, so that errors are reported here.
        for override in table.get("overrides", []):
            _merge_layers([table, override])
            if "select" not in override:
                raise KeyError("select")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            "[tool.cibuildwheel] is not a valid cibuildwheel configuration",
            f"{type(error).__name__}: {error}",
            "Correct or remove the [tool.cibuildwheel] table.",
        ) from None
    return options


def matches_selector(patterns: list[str], python_version: str, arch: str) -> bool:
    identifier = f"{PythonVersion.parse(python_version).abi_tag}-manylinux_{arch}"
    return any(fnmatchcase(identifier, pattern) for pattern in _expand_selectors(patterns))


def _expand_selectors(patterns: list[str]) -> list[str]:
    try:
        return [
            pattern
            for entry in patterns
            for token in entry.split()
            for pattern in bracex.expand(token)
        ]
    except bracex.ExpansionLimitException as error:
        raise UsageError(
            f"the selector {' '.join(patterns)[:80]!r} in [tool.cibuildwheel] "
            "expands to too many patterns",
            str(error),
            "Replace some of its brace expressions with wildcards.",
        ) from None


def _merge_layers(layers: list[dict[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for layer in layers:
        for name, raw_value in layer.items():
            if name in ("linux", "overrides", "select", "inherit", *_OTHER_PLATFORMS):
                continue
            value, inherit_mode = (
                _normalize_option(name, raw_value),
                layer.get("inherit", {}).get(name),
            )
            if name in options and inherit_mode in ("append", "prepend"):
                first, last = (
                    (options[name], value) if inherit_mode == "append" else (value, options[name])
                )
                value = first | last if isinstance(value, dict) else first + last
            options[name] = value
    return options


def _normalize_option(name: str, value: Any) -> Any:
    if name in _ENVIRONMENT_OPTIONS:
        if isinstance(value, dict):
            return {key: str(item) for key, item in value.items()}
        return dict(token.split("=", 1) for token in shlex.split(value))
    if name == "config-settings":
        if isinstance(value, dict):
            return {
                key: list(map(str, item)) if isinstance(item, list) else str(item)
                for key, item in value.items()
            }
        values_by_key: dict[str, list[str]] = {}
        for key, _, item in (token.partition("=") for token in shlex.split(value)):
            values_by_key.setdefault(key, []).append(item)
        return {key: items if len(items) > 1 else items[0] for key, items in values_by_key.items()}
    if isinstance(value, list):
        return list(map(str, value))
    if isinstance(value, str) and name not in _COMMAND_OPTIONS:
        return shlex.split(value)
    return [str(value)] if value else []
