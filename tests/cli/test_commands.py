import json
import os
import pty
import subprocess
import sys

from manybuild.cache.inventory import COMPLETE_MARKER
from manybuild.compile.cache.entry_format import encode_entry
from manybuild.project.locate import get_project_cache_key

CONFIG = """
matrix.accel = ["cpu", "cuda-13.0"]
build.gpu-archs = ["7.0", "9.0"]
[[rule]]
when = { accel = "cuda" }
build.env = { FORCE = "{cuda.major}" }
"""


def test_plan_shows_excluded_archs_and_filters_by_id(project):
    project.write_config(CONFIG)
    assert "7.5 9.0 (excluded: 7.0)" in project.run_command("plan").stdout
    (variant,) = project.run_plan("--only", "*-cu*")["variants"]
    assert variant["axes"] == {"python": "3.12", "accel": "cuda-13.0"}
    assert variant["gpu_archs"] == ["7.5", "9.0"]
    assert project.run_command("plan", "--only", "cp311*").returncode == 2


def test_explain_shows_setting_origins(project):
    result = project.write_config(CONFIG).run_command("explain", "--only", "*-cu130", "--json")
    settings = json.loads(result.stdout)["variants"][0]["settings"]
    assert settings["build.env.FORCE"] == {"value": "13", "origin": "rule 1"}
    assert settings["toolchain.glibc"] == {"value": "2.28", "origin": "default"}
    text = project.run_command("explain").stdout
    assert "rule 1 (accel cuda)" in text
    assert "build.before" not in text
    assert "build.before" in project.run_command("explain", "--all").stdout


def test_clean_scope_follows_options(project, tmp_path):
    cache = tmp_path / "cache"
    work_directory = cache / "work" / get_project_cache_key(str(project.directory))
    toolchain = cache / "toolchains/python-0123456789ab"
    directories = [
        work_directory,
        cache / "objects/ab" / ("c" * 62),
        toolchain,
        project.directory / "dist",
    ]
    for path in (
        work_directory / "log",
        directories[1],
        toolchain / COMPLETE_MARKER,
        directories[3] / "wheel",
    ):
        path.parent.mkdir(parents=True)
        path.write_bytes(encode_entry([path.parent.name + path.name]))
    for removed_count, options in enumerate([[], ["--compile-cache"], ["--all"]], 1):
        assert project.run_command("clean", *options).returncode == 0
        assert [directory for directory in directories if directory.exists()] == directories[
            removed_count:
        ]


def test_progress_is_table_on_tty_and_lines_on_pipe(project_with_toolchains):
    project_with_toolchains.write_setuptools_project().write_config()
    master_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "manybuild", "build", project_with_toolchains.directory]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(command, stdout=terminal_fd, stderr=terminal_fd, env=env):
        os.close(terminal_fd)
        terminal_output = b""
        while b"artifacts in" not in terminal_output:
            terminal_output += os.read(master_fd, 1 << 16)
    os.close(master_fd)
    assert b"0 of 1 done" in terminal_output
    assert b"\x1b[" in terminal_output

    result = project_with_toolchains.write_files(
        {"core.c": "int answer(void) { return 1; }"}
    ).run_command("build")
    assert "cp312: build\n" in result.stderr
    assert "\x1b" not in result.stderr + result.stdout
    row = next(line for line in result.stdout.splitlines() if line.startswith("cp312"))
    assert "1/2" in row
    assert row.endswith("dist/logs/cp312.log")
