"""Cancellation of one of several runs in a process."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.faults import is_process_alive, wait_for_pids, wait_until

from manybuild.util import process, process_scope
from manybuild.util.process import Cancellation, StopRequested

# Starts a daemon, and blocks until the file `go` exists.
BLOCKING_SCRIPT = """(setsid sleep 999 >/dev/null 2>&1 & echo $! >> pids); echo $$ >> pids
until [ -e go ]; do sleep 0.05; done; kill $(head -1 pids); echo finished"""


def run_blocking_script(cancellation, directory):
    """Run the script as the scheduler runs a compiler: in a scope, two thread pools deep."""

    def run_variant():
        with (
            process_scope.ProcessScope(directory, 1).make_current(),
            process_scope.create_scoped_pool(1) as pool,
        ):
            return pool.submit(
                process.check_output, ["sh", "-c", BLOCKING_SCRIPT], cwd=directory
            ).result()

    with cancellation.activate(), process.open_thread_pool(1) as pool:
        return pool.submit(run_variant).result()


def test_cancel_kills_only_the_processes_of_its_run(tmp_path):
    (cancelled_directory := tmp_path / "cancelled").mkdir()
    (other_directory := tmp_path / "other").mkdir()
    cancellation = Cancellation()
    with ThreadPoolExecutor(2) as pool:
        cancelled_run = pool.submit(run_blocking_script, cancellation, cancelled_directory)
        other_run = pool.submit(run_blocking_script, Cancellation(), other_directory)
        try:
            cancelled_pids = wait_for_pids(cancelled_directory / "pids", 2)
            other_pids = wait_for_pids(other_directory / "pids", 2)
            cancellation.cancel()
            assert isinstance(cancelled_run.exception(60), StopRequested)
            wait_until(lambda: not any(map(is_process_alive, cancelled_pids)))
            assert all(map(is_process_alive, other_pids))
        finally:
            (cancelled_directory / "go").touch()
            (other_directory / "go").touch()
        assert other_run.result() == "finished\n"


def test_cancel_during_spawn_kills_the_daemon(tmp_path):
    pids = []

    def spawn_and_cancel(env):
        command = ["sh", "-c", BLOCKING_SCRIPT]
        child = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
        pids.extend(wait_for_pids(tmp_path / "pids", 2))
        wait_until(lambda: os.getsid(pids[0]) == pids[0])
        cancellation.cancel()
        return child

    with (
        pytest.raises(StopRequested),
        Cancellation().activate() as cancellation,
        process_scope.ProcessScope(tmp_path, 1).make_current(),
        process.supervise_child(spawn_and_cancel, None),
    ):
        pass
    assert not any(map(is_process_alive, pids))


def test_cancelled_run_starts_no_process_and_later_run_does(tmp_path):
    with Cancellation().activate() as cancellation:
        cancellation.cancel()
        with pytest.raises(StopRequested), process_scope.create_thread_pool(1) as pool:
            pool.submit(process.check_output, ["touch", tmp_path / "started"]).result()
    assert not (tmp_path / "started").exists()
    assert process.check_output(["echo", "later"]) == "later\n"


def test_failure_in_thread_pool_does_not_cancel_the_outer_cancellation():
    with Cancellation().activate() as cancellation:
        with suppress(ZeroDivisionError), process.open_thread_pool(1) as pool:
            future = pool.submit(process.check_output, ["sleep", "999"])
            raise ZeroDivisionError
        assert future.cancelled() or isinstance(future.exception(), StopRequested)
        assert not cancellation.is_cancelled
        assert process.check_output(["echo", "later"]) == "later\n"
