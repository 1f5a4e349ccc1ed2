"""Builds in unusual host environments."""

import fcntl
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from support.faults import SYSTEM_TOOLCHAIN_SETTING, seed_cache, write_library_project
from support.projects import EXAMPLE_DIRECTORY, run_git, run_manybuild
from uv import find_uv_bin

from manybuild import DEFAULT_PYTHON_VERSION

# root bypasses permissions. In a new user namespace, the same owner is an unprivileged user.
NON_ROOT_PREFIX = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


def test_read_only_symlinked_worktree_with_polluted_env(project_with_toolchains, tmp_path):
    source = """
        #ifdef LEAKED_FLAG
        #error the build inherited the flags of the shell
        #endif
        int answer(void) { return 42; }
    """
    project_with_toolchains.write_setuptools_project().write_files(
        {"données/réel.c": source}
    ).write_config()
    (project_with_toolchains.directory / "core.c").unlink()
    (project_with_toolchains.directory / "core.c").symlink_to("données/réel.c")
    worktree = tmp_path / "l'été à Zürich"
    run_git(project_with_toolchains.commit_all().directory, "worktree", "add", "--detach", worktree)
    (link := tmp_path / "link").symlink_to(worktree)
    (decoy_bin_directory := tmp_path / "other/bin").mkdir(parents=True)
    for name in ("python", "python3", "gcc", "cmake", "uv", "patchelf", "strip"):
        (decoy_bin_directory / name).symlink_to(shutil.which("false"))
    env = os.environ | {
        **dict.fromkeys(["CFLAGS", "CPPFLAGS", "LDFLAGS"], "-DLEAKED_FLAG --nonsense"),
        **dict.fromkeys(
            ["CONDA_PREFIX", "VIRTUAL_ENV", "LIBRARY_PATH"], str(decoy_bin_directory.parent)
        ),
        **dict.fromkeys(["CC", "UV_PYTHON"], str(decoy_bin_directory / "python")),
        "PATH": f"{decoy_bin_directory}:{os.environ['PATH']}",
        "LC_ALL": "C",
    }

    def run_as_user(*arguments):
        command = [*NON_ROOT_PREFIX, sys.executable, "-m", "manybuild", *arguments]
        return subprocess.run(command, env=env, cwd=link, capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", worktree, project_with_toolchains.directory], check=True)
    try:
        rejected_result, build_result = (
            run_as_user("build"),
            run_as_user("build", link, "--json", "-o", tmp_path / "là-bas"),
        )
    finally:
        subprocess.run(
            ["chmod", "-R", "u+w", worktree, project_with_toolchains.directory], check=True
        )
        run_as_user("clean")
    assert (rejected_result.returncode, "-o" in rejected_result.stderr.split()) == (2, True), (
        rejected_result.stderr
    )
    assert build_result.returncode == 0, build_result.stderr
    assert "answer=42" in Path(json.loads(build_result.stdout)["variants"][0]["log"]).read_text()
    assert not run_git(worktree, "status", "--porcelain", "--ignored")


@pytest.mark.slow
def test_home_with_space_and_no_git(project_with_toolchains, toolchains, tmp_path):
    write_library_project(project_with_toolchains, extra_config=SYSTEM_TOOLCHAIN_SETTING)
    (bin_directory := tmp_path / "bin").mkdir()
    for path in Path("/usr/bin").iterdir():
        if not path.name.startswith("git"):
            (bin_directory / path.name).symlink_to(path)
    home = str(tmp_path / "Zoë O'Neil")
    env = {"HOME": home, "XDG_CACHE_HOME": "", "MANYBUILD_CACHE": "", "PATH": str(bin_directory)}
    cache = Path(json.loads(run_manybuild("cache", "--json", env=env).stdout)["path"])
    try:
        shutil.rmtree(cache / "locks")
        seed_cache(cache, toolchains, project_with_toolchains.build_single_variant())
        assert cache.parent.stat().st_mode & 0o077 == 0
        assert (
            project_with_toolchains.write_files({"more": ""}).build_single_variant(env=env)[
                "compiled"
            ]
            == 1
        )
    finally:
        shutil.rmtree(cache)


def test_narrow_terminal_without_color(project_with_toolchains):
    write_library_project(
        project_with_toolchains,
        extra_config='matrix.own = ["a_value_that_is_longer_than_the_terminal_is_wide"]',
    )
    master_fd, slave_fd = pty.openpty()
    fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", 10, 30, 0, 0))
    command = [sys.executable, "-m", "manybuild", "build", project_with_toolchains.directory]
    env = os.environ | {"NO_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "30"}
    output = b""
    with subprocess.Popen(command, env=env, stdout=slave_fd, stderr=slave_fd) as build_process:
        os.close(slave_fd)
        with suppress(OSError):  # Raised when the terminal closes.
            while chunk := os.read(master_fd, 4096):
                output += chunk
    os.close(master_fd)
    assert (build_process.returncode, b"1 built" in output, b"0 of 1" in output) == (0, True, True)
    assert not re.search(rb"\x1b\[(\d+;)*[349]\d[\d;]*m", output)


def test_dependencies_have_binary_wheels(toolchains):
    uv_command = [find_uv_bin(), "--cache-dir", toolchains / "downloads/uv", "--system-certs"]
    options = ["--only-binary=:all:", "--python-platform=x86_64-manylinux_2_28"]
    pyproject_path = EXAMPLE_DIRECTORY.parents[1] / "pyproject.toml"
    command = [
        *uv_command,
        "pip",
        "compile",
        pyproject_path,
        f"--python-version={DEFAULT_PYTHON_VERSION}",
        *options,
    ]
    assert b"py-rattler==" in subprocess.check_output(command)
