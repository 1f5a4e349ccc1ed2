"""Container images for tests, built from the host's Debian packages. Nothing is pulled."""

import functools
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from manybuild.cache.directory import Cache
from manybuild.util.files import hash_value, write_atomic

BASE_PACKAGES = (
    "base-files",
    "bash",
    "coreutils",
    "dash",
    "findutils",
    "grep",
    "libc-bin",
    "mawk",
    "sed",
)
COMPILER_PACKAGES = ("g++",)
_EXCLUDED_PREFIXES = (
    "/usr/share/doc/",
    "/usr/share/info/",
    "/usr/share/locale/",
    "/usr/share/man/",
)
# A sandbox may not raise its limits to podman's defaults, and may lack what crun and systemd need.
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "host"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def use_podman(monkeypatch):
    """Give podman, in child processes too, storage in the cache of the `toolchains` fixture."""
    if not shutil.which("podman") or not shutil.which("dpkg-query"):
        pytest.skip("needs Debian's podman, which .ci/run installs")
    directory = Cache.from_environment().root / "podman"
    # Its sockets need a short path.
    runtime_directory = Path(tempfile.gettempdir(), f"podman-{hash_value(str(directory))[:8]}")
    storage_config = (
        f'[storage]\ndriver = "overlay"\ngraphroot = "{directory}/storage"\n'
        f'runroot = "{runtime_directory}"\n'
    )
    for variable, text in {
        "CONTAINERS_CONF": _CONTAINERS_CONF,
        "CONTAINERS_STORAGE_CONF": storage_config,
        # With no registry to search, an unknown short name fails immediately.
        "CONTAINERS_REGISTRIES_CONF": "unqualified-search-registries = []\n",
    }.items():
        write_atomic(path := directory / variable.lower(), text.encode())
        monkeypatch.setenv(variable, str(path))
    monkeypatch.setenv("MANYBUILD_CONTAINER_ENGINE", "podman")


def run_podman(*arguments, **options):
    command = ["podman", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get_or_create_image(*packages):
    """Return an image with `BASE_PACKAGES` and `packages`, and no Python, git or apt."""
    all_packages = _add_dependencies([*BASE_PACKAGES, *packages])
    versions = [(name, _list_installed_packages()[name][0]) for name in all_packages]
    name = f"localhost/manybuild-tests:{hash_value(versions)[:12]}"
    with Cache.from_environment().acquire_lock("test-images"):
        if subprocess.run(["podman", "image", "exists", name]).returncode:
            with tempfile.NamedTemporaryFile(suffix=".tar") as file:
                _write_root_filesystem(all_packages, file)
                path_instruction = "ENV PATH=/usr/local/bin:/usr/bin:/bin"
                run_podman("import", "--quiet", "--change", path_instruction, file.name, name)
    return name


@functools.cache
def _list_installed_packages():
    """Return each installed package's version and dependencies."""
    fields = "${db:Status-Status}\t${Package}\t${Version}\t${Pre-Depends},${Depends}\n"
    lines = subprocess.check_output(["dpkg-query", "-W", "-f", fields], text=True).splitlines()
    rows = (line.split("\t") for line in lines)
    return {row[1]: (row[2], row[3].split(",")) for row in rows if row[0] == "installed"}


def _add_dependencies(packages):
    closure = list(packages)
    for package in closure:
        for dependency in _list_installed_packages()[package][1]:
            choices = (c.split()[0].partition(":")[0] for c in dependency.split("|") if c.strip())
            name = next(
                (choice for choice in choices if choice in _list_installed_packages()), None
            )
            if name and name not in closure:
                closure.append(name)
    return sorted(closure)


def _write_root_filesystem(packages, file):
    package_files = subprocess.check_output(["dpkg-query", "-L", *packages], text=True).splitlines()
    names = [
        name
        for name in package_files
        if name.startswith("/") and not name.startswith(_EXCLUDED_PREFIXES)
    ]
    # Packages still list /bin/sh, although /bin is a symlink to /usr/bin.
    paths = {os.path.join(os.path.realpath(os.path.dirname(n)), os.path.basename(n)) for n in names}
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path in sorted(paths - {"/."}):
            if os.path.lexists(path) and os.access(path, os.R_OK, follow_symlinks=False):
                archive.add(path, recursive=False)
        # Alternatives.
        for symlink_name, target in {"awk": "mawk", "cc": "gcc", "c++": "g++"}.items():
            if f"/usr/bin/{target}" in paths:
                entry = tarfile.TarInfo(f"usr/bin/{symlink_name}")
                entry.type, entry.linkname = tarfile.SYMTYPE, target
                archive.addfile(entry)
    file.flush()
