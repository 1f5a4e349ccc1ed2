"""Resolve and install Python packages through uv."""

import base64
import csv
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from manybuild.errors import ManybuildError
from manybuild.toolchain.external_files import find_paths
from manybuild.toolchain.interpreter import find_site_packages
from manybuild.toolchain.requests import HOST_GLIBC, PythonRequest
from manybuild.toolchain.torch_index import TORCH_PACKAGES, TorchIndex
from manybuild.toolchain.uv_command import (
    MACHINE_TOOLS,
    NO_TOOLS,
    BuildTools,
    SourceBuildRequiredError,
    run_uv,
)
from manybuild.util.files import hash_file
from manybuild.util.redaction import strip_url_credentials

_logger = logging.getLogger(__name__)

Pins = dict[str, list[str]]  # "numpy==2.1.0" to the hashes of its files.
# An internal directory of uv's cache. uv renames it when its layout changes, so manybuild never
# modifies an unknown layout.
CONTENT_STORE_DIRECTORY = "files-v0"


def run_with_lazy_tools[Result](
    action: Callable[[BuildTools], Result], get_tools: Callable[[], BuildTools] | None
) -> Result:
    """Run `action`, and call `get_tools` only if a requirement has to be built from source."""
    if not get_tools:
        return action(MACHINE_TOOLS)
    with suppress(SourceBuildRequiredError):
        return action(NO_TOOLS)
    return action(get_tools())


def resolve_pins(
    request: PythonRequest,
    python: Path,
    downloads_directory: Path,
    tools: BuildTools = MACHINE_TOOLS,
    index_packages: Collection[str] = ("torch",),
) -> Pins:
    """Resolve `request`, with `index_packages` and torch's packages from its `torch_index`."""

    def compile_requirements(index_options: list[str]) -> str:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as overrides:
            print(request.torch, file=overrides, flush=True)
            return run_uv(
                downloads_directory,
                f"cannot resolve {', '.join(request.requires)} for Python {request.python}",
                *("pip", "compile", "-", "--python", str(python), *_get_platform_options(request)),
                *("--generate-hashes", "--no-header", "--no-annotate"),
                *("--overrides", overrides.name, *index_options),
                input="\n".join(request.requires),
                tools=tools,
            )

    requirements = strip_url_credentials(" ".join(request.requires))
    _logger.info("resolving %s for Python %s", requirements, request.python)
    index = TorchIndex(request.torch_index, index_packages)
    while True:
        text = index.run_command(compile_requirements)
        lines = (re.split(r"\s+--hash=", line) for line in text.replace("\\\n", "").splitlines())
        pins = {strip_url_credentials(pin.strip()): hashes for pin, *hashes in lines if pin.strip()}
        if not index.add_packages(TORCH_PACKAGES.intersection(_get_names(pins).values())):
            return pins


def _get_names(pins: Pins) -> dict[str, str]:
    """Return the package name of each pin."""
    return {pin: match[0] for pin in pins if (match := re.match(r"\w[\w.-]*", pin))}


def _get_platform_options(request: PythonRequest) -> list[str]:
    """Return uv's options for the baseline manylinux platform of `request`, not for the host.

    An environment is shared with containers, whose glibc may be older.
    """
    return ["--python-platform", f"{request.arch}-manylinux_{HOST_GLIBC.replace('.', '_')}"]


def create_venv(
    venv_directory: Path,
    python: Path,
    request: PythonRequest,
    pins: Pins,
    downloads_directory: Path,
    torch_site_packages: Path | None = None,
    tools: BuildTools = MACHINE_TOOLS,
) -> None:
    """Create a virtual environment with exactly `pins`, and `torch_site_packages` on its path."""
    options = ("--no-project", "--allow-existing", "-p", python)
    arguments = ("venv", *options, venv_directory.absolute())
    run_uv(downloads_directory, "cannot create a virtual environment", *arguments)
    if torch_site_packages:  # Follows the environment's packages on sys.path.
        (find_site_packages(venv_directory) / "user-torch.pth").write_text(
            f"{torch_site_packages}\n"
        )
    install_pins(venv_directory, request, pins, downloads_directory, tools)


def install_pins(
    environment: Path,
    request: PythonRequest,
    pins: Pins,
    downloads_directory: Path,
    tools: BuildTools,
    options: Sequence[str] = (),
) -> None:
    """Install `pins` into `environment`. `options` are extra arguments for `uv pip install`."""
    if not pins:
        return
    names = _get_names(pins)
    _logger.info("installing %s into %s", ", ".join(names.values()), environment)

    def install(mode_options: list[str], index_options: list[str]) -> str:
        return run_uv(
            downloads_directory,
            f"cannot install {', '.join(pins)}",
            *_get_install_args(environment),
            *_get_platform_options(request),
            *("--requirement", "-"),
            *(*options, *mode_options, *index_options),
            input="\n".join(" --hash=".join([pin, *hashes]) for pin, hashes in pins.items()),
            tools=tools,
            package_names=list(names.values()),
        )

    index = TorchIndex(request.torch_index, TORCH_PACKAGES.intersection(names.values()))
    # uv would reuse its wheel of a source tree for as long as pyproject.toml is unchanged.
    refresh_options = [
        f"--refresh-package={pin.split()[0]}" for pin in pins if _is_source_tree(pin)
    ]
    if not refresh_options:
        with suppress(ManybuildError):
            # Without --offline, uv queries the index even for cached files.
            index.run_command(partial(install, ["--offline"]))
            return
    _logger.info("downloading the packages missing from uv's cache for %s", environment)
    # A lock file of version 0.1.0 can pin any package to a file of torch's index.
    locked_names = [name for pin, name in names.items() if pins[pin]]
    index.run_command(partial(install, refresh_options), locked_names)


def _is_source_tree(pin: str) -> bool:
    return any(map(os.path.isdir, find_paths(pin)))


def find_modified_files(environment: Path) -> list[Path]:
    """Return the installed files that differ from their RECORD. uv does not check its cache."""
    root = find_site_packages(environment)
    expected_digests: dict[str, set[str]] = {}  # Several packages can install one file.
    for record in root.glob("*.dist-info/RECORD"):
        for row in csv.reader(record.read_text("utf-8").splitlines()):
            if len(row) > 1 and row[1].startswith("sha256=") and not row[0].startswith(".."):
                with suppress(ValueError):
                    expected = base64.urlsafe_b64decode(row[1].removeprefix("sha256=") + "==")
                    expected_digests.setdefault(row[0], set()).add(expected.hex())
    return [
        root / name
        for name, digests in expected_digests.items()
        if (root / name).is_file() and hash_file(root / name) not in digests
    ]


def evict_corrupted_packages(downloads_directory: Path, corrupted_files: list[Path]) -> None:
    """Remove the packages of `corrupted_files` from uv's cache, which they are hard-linked to."""
    names = set()
    for site_directory in {
        parent
        for path in corrupted_files
        for parent in path.parents
        if parent.name == "site-packages"
    }:
        files = [
            os.fsencode(p.relative_to(site_directory))
            for p in corrupted_files
            if p.is_relative_to(site_directory)
        ]
        for record in site_directory.glob("*.dist-info/RECORD"):
            if record in corrupted_files or any(map(record.read_bytes().__contains__, files)):
                names.add(record.parent.name.partition("-")[0])
    # uv deduplicates content, and would link a new download to the corrupted copy.
    inodes = {path.lstat().st_ino for path in corrupted_files if path.exists()}
    for cached_file in downloads_directory.glob(f"uv/{CONTENT_STORE_DIRECTORY}/*/*"):
        with suppress(FileNotFoundError):  # Another environment is being repaired concurrently.
            if cached_file.lstat().st_ino in inodes:
                cached_file.unlink()
    if names:
        run_uv(downloads_directory, "cannot evict a corrupted download", "cache", "clean", *names)


def install_wheel(venv_directory: Path, wheel: Path, downloads_directory: Path) -> None:
    run_uv(
        downloads_directory,
        f"cannot install {wheel.name}",
        *_get_install_args(venv_directory),
        "--no-cache",
        "--offline",
        wheel,
    )


def install_for_user(python: Path, wheel: Path, downloads_directory: Path) -> None:
    """Install `wheel` and its missing dependencies into the user's environment for `python`."""
    options = ["--python", str(python), "--link-mode=copy", "--reinstall-package"]
    name = wheel.name.partition("-")[0]
    run_uv(
        downloads_directory, f"cannot install {wheel.name}", "pip", "install", *options, name, wheel
    )


def _get_install_args(venv_directory: Path) -> Sequence[str | Path]:
    return ("pip", "install", "--python", venv_directory / "bin/python", "--no-deps")
