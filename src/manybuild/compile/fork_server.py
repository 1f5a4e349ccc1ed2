"""A small fork server that starts, and optionally traces, compilers and linkers.

Starting an interpreter for each command would take longer than preprocessing a small source.
Standard input is a socket. Each message on it passes the descriptor of a new connection, which
transmits one request, the child's process id, and the result. Only the standard library and
`tracer.py` are importable here.
"""

import marshal
import os
import resource
import signal
import socket
import tempfile
from contextlib import suppress
from functools import partial
from typing import NoReturn

import tracer  # type: ignore[import-not-found]


def _execute_command(command: list[str], cwd: str, env: dict[str, str]) -> NoReturn:
    try:
        for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(signal_number, signal.SIG_DFL)
        os.execvpe(command[0], command, env)
    except OSError as error:
        os.write(2, os.fsencode(f"manybuild: cannot run {command[0]} in {cwd}: {error.strerror}\n"))
    finally:
        os._exit(127)


def _serve_connection(descriptor: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.set_inheritable(descriptor, False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream_fd in (1, 2):
        with tempfile.TemporaryFile() as file:
            os.dup2(file.fileno(), stream_fd)
    with open(descriptor, "rb") as requests, open(descriptor, "wb", closefd=False) as responses:
        command, cwd, env, is_traced = marshal.loads(marshal.load(requests))
        os.chdir(cwd)
        marshal.dump(os.getpid(), responses)
        responses.flush()
        execute = partial(_execute_command, command, cwd, env)
        if is_traced:
            status, trace_report = tracer.run_traced(execute)
        else:
            status, trace_report = os.waitpid(os.fork() or execute(), 0)[1], b""
        outputs = [os.pread(stream_fd, os.fstat(stream_fd).st_size, 0) for stream_fd in (1, 2)]
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        marshal.dump(
            (os.waitstatus_to_exitcode(status), *outputs, cpu_seconds, trace_report), responses
        )
        responses.flush()
        requests.read()  # The process id must not be reused while the client may signal it.


def _reap_children(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    signal.signal(signal.SIGCHLD, _reap_children)
    tempfile.gettempdir()  # Cache the result, so that no fork repeats the search.
    listener = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(listener, 1, 1)[1]:
        with suppress(OSError):  # If the fork fails, the client reads EOF.
            if not os.fork():
                try:
                    _serve_connection(descriptors[0])
                finally:
                    os._exit(0)
        os.close(descriptors[0])
