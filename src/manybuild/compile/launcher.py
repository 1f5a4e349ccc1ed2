"""Run commands through `fork_server.py`."""

import atexit
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Self

from msgspec import Struct

from manybuild.util import descriptor_limit, process

# An import uses the cached bytecode, which a script's path on the command line does not.
_SERVER_CODE = "import sys; sys.path.append(sys.argv[1]); import fork_server; fork_server.main()"


class ExecutionResult(Struct, frozen=True):
    result: subprocess.CompletedProcess[bytes]
    cpu_seconds: float = 0.0
    trace_report: bytes = b""  # For `trace.parse_trace_report`.


class _ForkServer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process_and_channel: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self._stop_process)

    def open_connection(self) -> socket.socket:
        """Return a connection to a new fork. Start the server if it is not running."""
        with self._lock:
            if not self._process_and_channel or self._process_and_channel[0].poll() is not None:
                self._stop_process()
                self._process_and_channel = self._start_process()
            connection, peer = socket.socketpair()
            with peer:
                socket.send_fds(self._process_and_channel[1], [b"\0"], [peer.fileno()])
            return connection

    def _start_process(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        channel, peer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with peer:
            server = subprocess.Popen(
                [sys.executable, "-IS", "-c", _SERVER_CODE, os.path.dirname(__file__)],
                cwd="/",
                stdin=peer.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        descriptor_limit.restore_child_limit(server.pid)
        return server, channel

    def _stop_process(self) -> None:
        if self._process_and_channel:
            server, channel = self._process_and_channel
            channel.close()
            server.wait()


_fork_server = _ForkServer()


class ForkedCommand:
    """A running command. `pid` identifies its parent process, the session leader."""

    def __init__(
        self, command: Sequence[str], cwd: str, is_traced: bool, env: Mapping[str, str] | None
    ) -> None:
        self._command = list(command)
        request = marshal.dumps((self._command, cwd, dict(env or {}), is_traced))
        try:
            with _fork_server.open_connection() as connection:
                connection.sendall(marshal.dumps(request))  # One bytes object minimizes reads.
                self._response_stream = connection.makefile("rb")  # Keeps the socket open.
            self.pid: int = marshal.load(self._response_stream)
        except EOFError, ConnectionError:
            raise process.CommandError(f"cannot fork to run {command[0]} in {cwd}") from None

    def wait_for_result(self) -> ExecutionResult:
        try:
            status, stdout, stderr, cpu_seconds, trace_report = marshal.load(self._response_stream)
        except EOFError, ConnectionError:
            process.kill_session(self.pid)  # An untraced command outlives its parent.
            return ExecutionResult(
                subprocess.CompletedProcess(self._command, -signal.SIGKILL, b"", b"")
            )
        result = subprocess.CompletedProcess(self._command, status, stdout, stderr)
        return ExecutionResult(result, cpu_seconds, trace_report)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._response_stream.close()


def start_command(
    command: Sequence[str], cwd: str, env: Mapping[str, str], *, is_traced: bool
) -> AbstractContextManager[ForkedCommand]:
    process.log_command(command, cwd)
    return process.supervise_child(partial(ForkedCommand, command, cwd, is_traced), env)


def run_traced(command: Sequence[str], cwd: str, env: Mapping[str, str]) -> ExecutionResult:
    with start_command(command, cwd, env, is_traced=True) as child:
        return child.wait_for_result()
