import io
import json
import logging
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from rich.console import Console
from rich.live import Live

from manybuild.cli.verbosity import log_to_stderr


def test_verbose_logs_to_stderr_only(project):
    project.write_config().commit_all()
    quiet, info, debug = (
        project.run_command("diff", "--base=HEAD", "--json", *options)
        for options in ([], ["-v"], ["-vv"])
    )
    assert json.loads(quiet.stdout) == json.loads(info.stdout) == json.loads(debug.stdout)
    assert quiet.stderr == ""
    assert "api.plan: selected 1 of 1 variants" in info.stderr
    assert "running git" not in info.stderr
    assert "running git" in debug.stderr


def test_records_go_through_live_display_without_credentials(capsys):
    terminal, logger = io.StringIO(), logging.getLogger("manybuild.test")
    console = Console(file=terminal, force_terminal=True, width=200)
    with log_to_stderr(1), Live("progress", console=console, auto_refresh=False):
        logger.info("fetching %s", "https://user:hunter2@example.invalid/repo")
    logger.info("after the command")
    assert "test: fetching https://example.invalid/repo" in terminal.getvalue()
    assert "after the command" not in terminal.getvalue()
    assert capsys.readouterr().err == ""


def test_verbose_build_logs_above_live_display(project_with_toolchains):
    project_with_toolchains.write_setuptools_project().write_config()
    master_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "manybuild", "build", "-vv", project_with_toolchains.directory]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    with subprocess.Popen(command, stdout=terminal_fd, stderr=terminal_fd, env=env) as child:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):  # EIO, once the child has closed the terminal.
            while chunk := os.read(master_fd, 1 << 16):
                output += chunk
    os.close(master_fd)
    assert child.returncode == 0
    # The display erases its lines before each record, and then draws them again.
    assert re.search(rb"\x1b\[2K\[ *[\d.]+\] util\.process: running .*0 of 1 done", output, re.S)
