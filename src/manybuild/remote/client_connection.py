"""The builder side of the protocol, over standard input and output."""

import itertools
import os
import signal
import threading
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import Any

from manybuild.cache.directory import Cache
from manybuild.remote import credentials, protocol
from manybuild.remote.protocol import BuildRequest, Message, ObjectUpload, Request, Response
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.requests import CondaRequest, PythonRequest
from manybuild.toolchain.uv import Pins
from manybuild.util import process


class ClientConnection:
    """The connection to the client. If the client disconnects, the main thread is interrupted."""

    def __init__(self, cancellation: process.Cancellation) -> None:
        self._cancellation = cancellation
        self._output_fd = os.dup(1)
        os.dup2(2, 1)  # Redirect stdout, so that library output cannot corrupt the stream.
        self._send_lock = threading.Lock()
        self._request_ids = itertools.count()
        self._pending_responses: dict[int, Future[Response]] = {}
        self.build_request: Future[BuildRequest] = Future()
        threading.Thread(target=self._run_receive_loop, daemon=True).start()

    def send_message(self, message: Message, payload: bytes = b"") -> None:
        with self._send_lock, open(self._output_fd, "wb", closefd=False) as stream:
            stream.write(protocol.encode_message(message, payload))

    def send_request(self, **fields: Any) -> Response:
        request_id = next(self._request_ids)
        future = self._pending_responses[request_id] = Future()
        process.raise_if_stopping()
        self.send_message(Request(request_id=request_id, **fields))
        response: Response = future.result()
        if response.error:
            raise response.error.to_exception()
        if response.netrc:
            credentials.add_netrc_entries(response.netrc)
        return response

    def _run_receive_loop(self) -> None:
        reader = protocol.MessageReader()
        try:
            while data := os.read(0, protocol.CHUNK_BYTES):
                for message, _ in reader.decode_chunk(data):
                    if isinstance(message, BuildRequest):
                        self.build_request.set_result(message)
                    elif isinstance(message, Response):
                        self._pending_responses.pop(message.request_id).set_result(message)
        finally:
            self._cancellation.cancel()
            for future in list(self._pending_responses.values()):
                future.set_exception(KeyboardInterrupt())
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


class RemoteEnvironmentManager(EnvironmentManager):
    """An environment manager that installs locally the packages that the client resolved."""

    def __init__(self, local_cache: Cache, connection: ClientConnection) -> None:
        super().__init__(local_cache)
        self._send_request = cache(connection.send_request)

    def get_conda_packages(self, request: CondaRequest) -> list[str]:
        return list(self._send_request(conda=request, locked=True).solution)

    def solve_conda_packages(self, request: CondaRequest) -> list[str]:
        return list(self._send_request(conda=request).solution)

    def get_python_pins(self, request: PythonRequest) -> Pins:
        return dict(self._send_request(python=request, locked=True).solution)

    def solve_python_pins(self, request: PythonRequest) -> Pins:
        return dict(self._send_request(python=request).solution)


class RelayedCache:
    """The shared cache, accessed through the client, which stores its URL and credentials."""

    def __init__(self, connection: ClientConnection, writable: bool) -> None:
        self._connection, self.writable = connection, writable

    def read_bytes(self, name: str) -> bytes | None:
        return self._connection.send_request(object=name).content

    def enqueue_upload(self, path: Path, name: str) -> None:
        if self.writable:
            self._connection.send_message(ObjectUpload(name), path.read_bytes())
