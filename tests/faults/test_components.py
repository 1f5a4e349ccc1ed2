"""Faults that need no toolchain."""

import errno
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.faults import is_process_alive, wait_for_pids
from support.projects import run_git, run_manybuild

from manybuild.util import process, process_scope
from manybuild.util.files import write_atomic
from manybuild.util.variant_log import VariantLog

WRITER_SCRIPT = """
import pathlib, sys
from manybuild.util.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    print(flush=True)
    input()
"""


def test_only_dead_writer_temp_file_removed(tmp_path):
    def start_writer(name):
        command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / name]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child.stdout.readline()
        return child

    (tmp_path / "mine.partial").touch()
    with start_writer("killed") as killed_writer, start_writer("living") as live_writer:
        killed_writer.kill()
        killed_writer.wait()
        write_atomic(tmp_path / "next", b"")
        live_writer.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == ["living", "mine.partial", "next"]


def test_daemon_killed_without_blocking_command(tmp_path):
    script = "setsid sleep 999 & echo $! >> pids; env -i sleep 999 & echo $! >> pids; printf end"
    log = VariantLog(tmp_path / "log")
    with process_scope.ProcessScope(tmp_path, 1).make_current():
        process.run_logged(["sh", "-c", script], log, "it", cwd=tmp_path, env=os.environ)
    assert not any(map(is_process_alive, wait_for_pids(tmp_path / "pids", 2)))
    assert log.path.read_text().endswith("\nend\n")


def test_log_write_error_stops_command(tmp_path):
    log = VariantLog(tmp_path / "log")
    command = ["sh", "-c", "ln -sf /dev/full log; yes"]
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        process.run_logged(command, log, "it", cwd=tmp_path, env=os.environ)


def plan_first_variant_id(url):
    result = run_manybuild("plan", "--json", url)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["variants"][0]["id"]


@pytest.mark.parametrize("corrupted_file", ["index.lock", "HEAD", "index"])
def test_corrupted_clone_is_recreated(project, corrupted_file):
    url = project.write_config().commit_all().directory.as_uri()
    assert plan_first_variant_id(url) == "cp312"
    (clone,) = Path(os.environ["MANYBUILD_CACHE"]).glob("sources/*")
    (clone / ".git" / corrupted_file).write_text("corrupted")
    project.write_config(python=["3.13"]).commit_all()
    assert plan_first_variant_id(url) == "cp313"


def test_fetched_commit_available_offline(project, tmp_path):
    commit = run_git(project.write_config().commit_all().directory, "rev-parse", "HEAD").strip()
    url = f"{project.directory.as_uri()}@{commit}"
    plan_first_variant_id(url)
    project.directory.rename(tmp_path / "away")
    assert plan_first_variant_id(url) == "cp312"


def test_progress_rate_proportional_to_granted_jobs(tmp_path):
    scope = process_scope.ProcessScope(tmp_path, job_count=2)
    with scope.make_current(), ExitStack() as exit_stack:
        rates = [scope.get_progress_rate()]
        for mark_state in (
            process_scope.mark_waiting,
            process_scope.mark_waiting,
            process_scope.mark_working,
            process_scope.mark_working,
        ):
            exit_stack.enter_context(mark_state())
            rates.append(scope.get_progress_rate())
    assert [*rates, scope.get_progress_rate()] == [1, 0, 0, 0.5, 1, 1]


def test_rocm_detection_leaves_no_temp_files(rocm, tmp_path):
    (temp_directory := tmp_path / "tmp").mkdir()
    script = "from manybuild.toolchain import system; assert list(system.list_rocm_installations())"
    env = os.environ | {"TMPDIR": str(temp_directory)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert not list(temp_directory.iterdir())
