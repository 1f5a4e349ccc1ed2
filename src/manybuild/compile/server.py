"""The Unix socket server that receives a run's compiler calls."""

import errno
import marshal
import os
import select
import shlex
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from manybuild.compile.runner import ProcessResult
from manybuild.errors import ManybuildError
from manybuild.util import process, process_scope

_CLIENT_SCRIPT = Path(__file__).with_name("client.py")
_ACCEPT_TIMEOUT_SECONDS = 3  # How long accept() may fail while no active call can free resources.
_ACCEPT_RETRY_SECONDS = 0.05
# Any other OSError is caused by the call's arguments, such as an unwritable output path.
_RESOURCE_ERRNOS = frozenset(
    {errno.EAGAIN, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}
)


class CallHandler(Protocol):
    def handle_call(
        self, compiler_name: str, arguments: Sequence[str], cwd: str, env: Mapping[str, str]
    ) -> ProcessResult | list[str]: ...


class _Response(NamedTuple):
    command: list[str]  # If not empty, the client executes it.
    status: int = 0
    stdout: bytes = b""
    stderr: bytes = b""

    @classmethod
    def from_error(cls, message: str) -> Self:
        return cls([], 1, stderr=f"manybuild: {message}\n".encode(errors="backslashreplace"))


class _Registration:
    """A variant's call handler, and the first server error in one of its calls."""

    def __init__(self, session: CallHandler) -> None:
        self.session = session
        self.context = copy_context()  # Contains the variant's scope and the run's cancellations.
        self.error: ManybuildError | None = None


class CompileServer:
    """A server on a Linux abstract socket, which leaves no file and has no path length limit.

    It handles at most `max_calls` calls at once, each in a thread. Further clients wait in the
    listen backlog, where they use none of this process's file descriptors.
    """

    def __init__(self, max_calls: int) -> None:
        self.address = f"manybuild-{os.urandom(12).hex()}"
        self._registrations: dict[str, _Registration] = {}
        self._call_slots = threading.Semaphore(max_calls)
        self._connections: set[socket.socket] = set()
        self._is_closing = False
        self._is_saturated = False  # Calls wait in the backlog, where their variant is unknown.
        self._fatal_error: ManybuildError | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.address)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._run_accept_loop, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        with suppress(OSError):  # The accept loop has failed, and closed the listener.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._call_slots.release()  # In case the accept loop is waiting for a call slot.

    @contextmanager
    def register_session(self, session_id: str, session: CallHandler) -> Iterator[None]:
        """Route calls for `session_id` to `session`. Raise `ManybuildError` after a server failure.

        A build can succeed despite a failed call: a configure probe treats it as a missing feature.
        That would change the artifact, so the variant must fail.
        """
        self._registrations[session_id] = registration = _Registration(session)
        try:
            with process_scope.register_throttle_check(lambda: self._is_saturated):
                yield
        except process.CommandError:
            if not self._fatal_error:  # The log shows the error of a single call.
                raise
        finally:
            del self._registrations[session_id]
        if error := self._fatal_error or registration.error:
            raise error

    def format_wrapper_script(self, session_id: str, compiler_name: str) -> str:
        """Return the body of a shell script that forwards `compiler_name` calls to this server."""
        client_command = [
            sys.executable,
            "-IS",
            str(_CLIENT_SCRIPT),
            self.address,
            session_id,
            compiler_name,
        ]
        return f'exec {shlex.join(client_command)} "$@"'

    def _run_accept_loop(self) -> None:
        with self._listener:  # Closing it disconnects the clients in the backlog.
            try:
                poller = select.poll()
                poller.register(self._listener, select.POLLIN)
                while poller.poll() and not self._is_closing:
                    if not self._call_slots.acquire(blocking=False):
                        with self._mark_saturated():
                            self._call_slots.acquire()
                    self._dispatch_connection(self._accept_connection())
            except BaseException as error:
                self._fatal_error = ManybuildError(
                    f"the compile server cannot accept calls: {_format_error(error)}",
                    "Check the limits that `ulimit -a` shows, or lower --jobs.",
                )

    @contextmanager
    def _mark_saturated(self) -> Iterator[None]:
        self._is_saturated = True
        try:
            yield
        finally:
            self._is_saturated = False

    def _accept_connection(self) -> socket.socket:
        """Accept a connection, retrying while file descriptors or memory may still be released."""
        deadline = time.monotonic() + _ACCEPT_TIMEOUT_SECONDS
        while True:
            try:
                return self._listener.accept()[0]
            except OSError:
                if self._connections:
                    deadline = time.monotonic() + _ACCEPT_TIMEOUT_SECONDS
                if self._is_closing or time.monotonic() > deadline:
                    raise
            time.sleep(_ACCEPT_RETRY_SECONDS)

    def _dispatch_connection(self, connection: socket.socket) -> None:
        self._connections.add(connection)
        try:
            threading.Thread(target=self._serve_connection, args=[connection], daemon=True).start()
        except RuntimeError, MemoryError:  # At the thread limit, other clients wait for this call.
            with self._mark_saturated():
                self._serve_connection(connection)

    def _serve_connection(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(EOFError, ConnectionError):  # The client was killed.
                # An abstract socket has no permissions, and a call runs with this process's
                # privileges.
                if _get_peer_uid(connection) == os.geteuid():
                    connection.sendall(marshal.dumps(tuple(self._handle_request(connection))))
        finally:
            self._connections.remove(connection)
            self._call_slots.release()

    def _handle_request(self, connection: socket.socket) -> _Response:
        try:
            with connection.makefile("rb") as stream:
                session_id, compiler_name, arguments, cwd, environ = marshal.load(stream)
            env = {os.fsdecode(key): os.fsdecode(value) for key, value in environ.items()}
        except (ValueError, TypeError, AttributeError) as error:
            return _Response.from_error(f"invalid compile request: {error}")
        if not (registration := self._registrations.get(session_id)):
            return _Response.from_error(
                f"{compiler_name}: the build of variant {session_id} has ended"
            )
        try:
            handle_call = registration.session.handle_call
            result = registration.context.copy().run(
                handle_call, compiler_name, arguments, cwd, env
            )
            if isinstance(result, list):
                return _Response(result)
            status = result.returncode if result.returncode >= 0 else 128 - result.returncode
            return _Response([], status, result.stdout, result.stderr)
        except process.StopRequested:
            return _Response.from_error(f"{compiler_name}: the build was stopped")
        except BaseException as error:
            message = f"{compiler_name}: {_format_error(error)}"
            if not registration.error and not _is_argument_error(error):
                findings = error.findings if isinstance(error, ManybuildError) else []
                registration.error = ManybuildError(
                    f"the compile server failed in a call of {message}", findings=findings
                )
            return _Response.from_error(message)


def _get_peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def _is_argument_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno not in _RESOURCE_ERRNOS


def _format_error(error: BaseException) -> str:
    """Return the message of `error`, with a traceback unless it is an OSError or ManybuildError."""
    if isinstance(error, OSError | ManybuildError):
        return str(error)
    return f"{error!r}\n{''.join(traceback.format_exception(error)).rstrip()}"
