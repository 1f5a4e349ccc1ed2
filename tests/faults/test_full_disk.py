"""Disk-full errors, on small tmpfs mounts in a private mount namespace."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.faults import assert_output_intact, write_library_project

from manybuild.project.locate import get_project_cache_key

UNSHARE_COMMAND = ["unshare", "--user", "--map-root-user", "--mount"]


@contextmanager
def mount_small_disk(directory):
    """Mount a small disk on `directory`, in a new mount namespace.

    Yields a function that runs manybuild in the namespace, and one that maps a path into it.
    """
    if subprocess.run([*UNSHARE_COMMAND, "true"]).returncode:
        pytest.skip("needs user namespaces")
    directory.mkdir(parents=True, exist_ok=True)
    script = 'mount -t tmpfs -o size=104m small "$0" && echo && read -r _'
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    with subprocess.Popen(
        [*UNSHARE_COMMAND, "sh", "-c", script, directory], **pipes
    ) as namespace_process:
        assert namespace_process.stdout.readline()
        nsenter_command = [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]

        def run_in_namespace(*arguments):
            command = [*nsenter_command, sys.executable, "-m", "manybuild", *arguments]
            return subprocess.run(command, capture_output=True, text=True)

        yield run_in_namespace, lambda path: Path(f"/proc/{namespace_process.pid}/root{path}")


@pytest.mark.parametrize("location", ["output", "build directory", "objects"])
def test_full_disk_reported_without_corruption(
    project_with_toolchains, toolchains, location, monkeypatch
):
    output_directory, objects_directory = (
        project_with_toolchains.directory / "dist",
        project_with_toolchains.directory.with_name("objects"),
    )
    work_directory = (
        toolchains / "work" / get_project_cache_key(str(project_with_toolchains.directory))
    )
    mount_point = {
        "output": output_directory,
        "build directory": work_directory,
        "objects": objects_directory,
    }[location]
    monkeypatch.setenv("MANYBUILD_OBJECT_CACHE", str(objects_directory))
    fill_command = f'[ -e "$MARKS/go" ] || cat /dev/zero > "{mount_point}/filler" 2>&- || true'
    marker_directory = write_library_project(
        project_with_toolchains, f"{fill_command}; $CC -O2 -c core.c"
    )
    with mount_small_disk(mount_point) as (run_in_namespace, map_path):
        result = run_in_namespace("build", project_with_toolchains.directory)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        assert "disk-full" in result.stderr or str(output_directory) in result.stderr, result.stderr
        assert "No space left on device" in result.stderr
        assert not list(map_path(output_directory).glob("*.*"))

        map_path(mount_point / "filler").unlink()
        (marker_directory / "go").touch()
        result = run_in_namespace("build", project_with_toolchains.directory, "--json")
        assert json.loads(result.stdout)["variants"][0]["status"] == "built"
        assert_output_intact(map_path(output_directory))
        assert not [
            path
            for root in (output_directory, objects_directory)
            for path in map_path(root).rglob("*.partial")
        ]
