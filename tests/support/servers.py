"""Run real servers on loopback for the duration of a test."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager


def find_free_ports(port_count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(port_count)]
        for listener in sockets:
            listener.bind(("127.0.0.1", 0))
        return [listener.getsockname()[1] for listener in sockets]


@contextmanager
def start_server(command, log_path, check_ready, env=None):
    """Run `command`, and enter the block once `check_ready()` no longer raises OSError."""
    with (
        log_path.open("wb") as output,
        subprocess.Popen(
            command, cwd=log_path.parent, env=env, stdout=output, stderr=output
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    check_ready()
                    break
                except OSError:
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    assert is_starting, log_path.read_text()[-3000:]
                    time.sleep(0.1)
            yield server
        finally:
            server.kill()
