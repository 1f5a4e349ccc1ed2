"""The compile server responds to every client, even after errors. Each client is a real process."""

import errno
import marshal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from support.faults import wait_until

from manybuild.compile.server import CompileServer
from manybuild.errors import ManybuildError
from manybuild.util import process
from manybuild.util.process_scope import ProcessScope


def create_session(error=None):
    """Create a session whose calls raise `error`, or else make the client print its arguments."""

    def handle(compiler, arguments, cwd, env):
        if error:
            raise error
        return ["/bin/echo", *arguments]

    return SimpleNamespace(handle_call=handle)


def run_client(server, session_name):
    command = ["sh", "-c", server.format_wrapper_script(session_name, "gcc"), "gcc", "hello"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def compile_server():
    with CompileServer(max_calls=1) as server, server.register_session("healthy", create_session()):
        yield server


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (KeyError("defect"), "Traceback"),
        (MemoryError(), "MemoryError"),
        (SystemExit(3), "SystemExit"),
        (ManybuildError("known failure"), "gcc: known failure"),
        (OSError(errno.EMFILE, "Too many open files"), "Too many open files"),
    ],
    ids=repr,
)
def test_handler_error_sent_to_client_and_fails_variant(compile_server, error, expected_message):
    with (
        pytest.raises(ManybuildError, match=expected_message),
        compile_server.register_session("faulty", create_session(error)),
    ):
        result = run_client(compile_server, "faulty")
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert run_client(compile_server, "healthy").stdout == "hello\n"


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(PermissionError(errno.EACCES, "denied"), "denied"), (process.StopRequested(), "was stopped")],
    ids=repr,
)
def test_argument_error_or_stop_fails_only_call(compile_server, error, expected_message):
    with compile_server.register_session("faulty", create_session(error)):
        result = run_client(compile_server, "faulty")
    assert result.returncode == 1
    assert expected_message in result.stderr


def test_call_for_finished_variant_rejected(compile_server):
    assert (
        "the build of variant finished has ended" in run_client(compile_server, "finished").stderr
    )


@pytest.mark.parametrize("request_bytes", [b"", b"\x01", marshal.dumps(1), marshal.dumps((1,) * 5)])
def test_invalid_request_releases_slot(compile_server, request_bytes):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + compile_server.address)
        connection.sendall(request_bytes)
    assert run_client(compile_server, "healthy").stdout == "hello\n"


def test_call_handled_when_thread_creation_fails(compile_server):
    previous_size = threading.stack_size(1 << 60)  # More than the address space.
    try:
        with pytest.raises(RuntimeError):
            threading.Thread().start()
        assert run_client(compile_server, "healthy").stdout == "hello\n"
    finally:
        threading.stack_size(previous_size)


def test_timeout_paused_while_calls_in_backlog(compile_server, tmp_path):
    variant_scope = ProcessScope(tmp_path, job_count=4)
    other_run_scope = ProcessScope(tmp_path, job_count=4)
    with variant_scope.make_current(), compile_server.register_session("slow", create_session()):
        with ThreadPoolExecutor() as executor, socket.socket(socket.AF_UNIX) as connection:
            connection.connect("\0" + compile_server.address)  # Takes the only slot.
            future = executor.submit(run_client, compile_server, "slow")
            wait_until(lambda: variant_scope.get_progress_rate() == 0)
            assert other_run_scope.get_progress_rate() == 1
        assert future.result().stdout == "hello\n"
        assert variant_scope.get_progress_rate() == 1
