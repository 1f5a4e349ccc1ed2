"""The client side of the builder protocol: send the build request and serve lookups."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from manybuild.build.session import BuildSession
from manybuild.plan.recipe import Recipe
from manybuild.remote import credentials, protocol
from manybuild.remote.protocol import (
    BuildAction,
    BuildRequest,
    ErrorMessage,
    Message,
    ObjectUpload,
    Request,
    Response,
    SharedCacheConfig,
)
from manybuild.util.process_scope import start_thread


def get_secret_env(recipes: Sequence[Recipe]) -> dict[str, str]:
    secret_names = (name for recipe in recipes for name in recipe.build.secrets)
    return {name: os.environ[name] for name in secret_names if name in os.environ}


class BuilderConnection:
    def __init__(self, session: BuildSession, send: Callable[[bytes], None]) -> None:
        self._session, self._send = session, send
        self._reader = protocol.MessageReader()
        self._send_lock = threading.Lock()
        self._shares_netrc = False  # Set for a container. A cluster worker has its own credentials.

    def send_build_request(
        self,
        action: BuildAction,
        recipes: Sequence[Recipe],
        *,
        project: str = "",
        environ: Mapping[str, str],
        jobs: int | None,
        shared_cache_url: str = "",
    ) -> None:
        """Request that the builder perform `action` for `recipes`.

        Without `shared_cache_url`, the builder accesses the shared cache through this process.
        """
        session = self._session
        self._shares_netrc = credentials.FILES_VARIABLE in environ
        remote_cache = session.compile_service.object_cache.remote
        self._send_message(
            BuildRequest(
                action=action,
                recipes=list(recipes),
                project=project,
                metadata=session.project,
                sources=session.sources,
                environ={
                    **environ,
                    **get_secret_env(recipes),
                    "SOURCE_DATE_EPOCH": str(session.epoch),
                },
                jobs=jobs,
                profile=session.options.profile,
                verify_cache=session.options.verify_cache,
                shared_cache=SharedCacheConfig(url=shared_cache_url, writable=remote_cache.writable)
                if remote_cache
                else None,
            )
        )

    def receive_data(self, data: bytes) -> Iterator[tuple[Message, bytes]]:
        """Yield the messages that `data` completes, except requests, uploads and errors.

        Raises `ManybuildError` if the builder sent an error message.
        """
        for message, payload in self._reader.decode_chunk(data):
            if isinstance(message, Request):
                start_thread(partial(self._handle_request, message))
            elif isinstance(message, ObjectUpload):
                self._session.compile_service.object_cache.store_entry(
                    message.name.partition("/")[2], payload
                )
            elif isinstance(message, ErrorMessage):
                raise message.to_exception()
            else:
                yield message, payload

    def _handle_request(self, request: Request) -> None:
        environments, use_lock = self._session.environments, request.locked
        remote_cache = self._session.compile_service.object_cache.remote
        solution: object = None
        content, netrc = None, ""
        try:
            if request.object:
                content = remote_cache.read_bytes(request.object) if remote_cache else None
            elif request.conda and use_lock:
                solution = environments.get_conda_packages(request.conda)
            elif request.conda:
                solution = environments.solve_conda_packages(request.conda)
            elif request.python:
                get_pins = (
                    environments.get_python_pins if use_lock else environments.solve_python_pins
                )
                solution = pins = get_pins(request.python)
                if self._shares_netrc:
                    netrc = credentials.format_netrc([request.python.torch_index, *pins])
        except Exception as error:  # Without a response, the builder would block forever.
            self._send_message(
                Response(request_id=request.request_id, error=ErrorMessage.from_exception(error))
            )
        except KeyboardInterrupt:
            pass
        else:
            self._send_message(
                Response(
                    request_id=request.request_id, solution=solution, content=content, netrc=netrc
                )
            )

    def _send_message(self, message: Message) -> None:
        # If the builder has exited, the reader of its output stream reports the cause.
        with self._send_lock, suppress(OSError, ValueError):
            self._send(protocol.encode_message(message))
