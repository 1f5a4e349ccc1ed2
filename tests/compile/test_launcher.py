import os
import signal

import psutil
import pytest

from manybuild.compile.launcher import run_traced, start_command
from manybuild.compile.trace import parse_trace_report


def test_command_inherits_no_environment_or_descriptors(tmp_path):
    (tmp_path / "input").write_text("content")
    script = 'cat input; echo "$NAME$HOME" >&2; ls /proc/self/fd; exit 3'
    execution = run_traced(["sh", "-c", script], str(tmp_path), {"NAME": "value"})
    assert execution.result.returncode == 3
    assert execution.result.stdout == b"content0\n1\n2\n3\n"  # 3 is the directory being listed.
    assert execution.result.stderr == b"value\n"
    assert parse_trace_report(execution.trace_report, ())["input"].is_file


@pytest.mark.parametrize("is_traced", [False, True])
def test_missing_executable_error_has_path(tmp_path, is_traced):
    with start_command(["/missing/cc"], str(tmp_path), {}, is_traced=is_traced) as child:
        result = child.wait_for_result().result
    assert result.returncode == 127
    assert b"cannot run /missing/cc" in result.stderr


def test_killed_fork_reported_and_server_restarted(tmp_path):
    with start_command(["sleep", "60"], str(tmp_path), {}, is_traced=False) as child:
        server = psutil.Process(child.pid).parent()
        child.kill()
        assert child.wait_for_result().result.returncode == -signal.SIGKILL
    server.kill()
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    assert run_traced(["true"], str(tmp_path), {}).result.returncode == 0
