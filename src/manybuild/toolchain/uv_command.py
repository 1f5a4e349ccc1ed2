"""Run uv, and control the environment of the build backends of requirements without a wheel."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct, field
from uv import find_uv_bin

from manybuild.config.load import read_toml
from manybuild.errors import ManybuildError
from manybuild.toolchain import network
from manybuild.util import process
from manybuild.util.redaction import strip_url_credentials

_BINARY = find_uv_bin()  # At import time, since sysconfig's first use is not thread-safe.
_HOOK_DIRECTORY = Path(__file__).with_name("backend_hook")
_REJECTION_MESSAGE = "manybuild: this source build needs a toolchain"


class BuildTools(Struct, frozen=True):
    """The compilers and tools with which a requirement without a wheel is built."""

    identity: str  # Built wheels are cached separately for each identity.
    variables: dict[str, str] = field(default_factory=dict)


MACHINE_TOOLS = BuildTools("machine")  # The host's tools, for builds outside a variant.
NO_TOOLS = BuildTools("none")  # A source build raises SourceBuildRequiredError.


class SourceBuildRequiredError(Exception):
    """uv started a build backend under `NO_TOOLS`."""


def run_uv(
    downloads_directory: Path,
    error_message: str,
    *arguments: str | Path,
    input: str = "",
    tools: BuildTools = MACHINE_TOOLS,
    package_names: Sequence[str] = (),
) -> str:
    """Return uv's output, or raise `ManybuildError` with `error_message`.

    uv caches the wheels that it builds for `package_names` by `tools.identity`.
    """
    cache_directory = downloads_directory / "uv"
    options = ["--cache-dir", str(cache_directory), "--no-python-downloads", "--system-certs"]
    with tempfile.TemporaryDirectory(prefix="manybuild-uv-") as temporary_path:
        directory = Path(temporary_path)
        env = _get_environment(tools, home=directory)
        # uv's cache key for a built wheel includes these variables, and not the environment.
        variables = {name: {"MANYBUILD_TOOLCHAIN": tools.identity} for name in package_names}
        _write_settings({"extra-build-variables": variables} if variables else {}, directory, env)
        command = [_BINARY, *options, "--quiet", "--color=never", *arguments]
        try:
            return process.check_output(command, cwd=directory, env=env, input=input)
        except process.CommandError as error:
            details = [strip_url_credentials(line) for line in error.details]
    if any(_REJECTION_MESSAGE in line for line in details):
        raise SourceBuildRequiredError
    if any(f"`{cache_directory}/" in line for line in details):
        details.append("If that file is corrupted, run manybuild clean --all.")
    raise ManybuildError(error_message, *details)


def _get_environment(tools: BuildTools, home: Path) -> dict[str, str]:
    env = network.get_uv_environment()
    variables = {"PATH": os.defpath, **network.remove_credentials(env)}
    if tools.variables:
        variables.pop("LD_LIBRARY_PATH", None)
        variables |= {"HOME": str(home), **tools.variables}
    env |= {"PYTHONPATH": str(_HOOK_DIRECTORY), "PYTHONDONTWRITEBYTECODE": "1"}
    settings = {
        "rejection": _REJECTION_MESSAGE if tools == NO_TOOLS else "",
        "removed": [*env, "MANYBUILD_BACKEND_SETTINGS"],
        "variables": variables,
    }
    return env | {"MANYBUILD_BACKEND_SETTINGS": json.dumps(settings)}


def _write_settings(settings: dict[str, object], directory: Path, env: dict[str, str]) -> None:
    """Write a project's uv.toml, which uv merges with the user's, and update `env` to match."""
    # Without a pyproject.toml in `directory`, uv would apply that of a parent directory.
    (directory / "pyproject.toml").write_text("[tool.uv.workspace]\n")
    path = directory / "uv.toml"
    # With UV_CONFIG_FILE or UV_NO_CONFIG set, uv does not search for uv.toml.
    if settings and (env.get("UV_CONFIG_FILE") or network.is_uv_config_disabled()):
        if user_file := env.get("UV_CONFIG_FILE"):
            settings = read_toml(Path(user_file)) | settings
        env["UV_CONFIG_FILE"] = str(path)
    path.write_bytes(msgspec.toml.encode(settings))
