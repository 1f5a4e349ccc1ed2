"""The protocol between two manybuild processes, over any byte stream.

The client sends a `BuildRequest` and `Response` messages. The builder sends all other types.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from manybuild.artifacts.manifest import Manifest
from manybuild.build.results import CompileCounts, VariantStatus
from manybuild.compile.records import CompileRecord
from manybuild.errors import Finding, ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.project.metadata import ProjectMetadata
from manybuild.project.snapshot import Sources
from manybuild.toolchain.requests import CondaRequest, PythonRequest

CHUNK_BYTES = 1 << 20
BuildAction = Literal["build", "configure", "enter", "resume"]
_ObjectName = Annotated[str, Meta(pattern=r"^objects/[0-9a-f]+$")]


class _Message(Struct, tag=True, frozen=True):
    pass


class ErrorMessage(_Message, frozen=True, kw_only=True):
    message: str
    details: list[str]
    findings: list[Finding]

    @classmethod
    def from_exception(cls, error: Exception) -> ErrorMessage:
        manybuild_error = (
            error if isinstance(error, ManybuildError) else ManybuildError(repr(error))
        )
        return cls(
            message=manybuild_error.message,
            details=manybuild_error.details,
            findings=manybuild_error.findings,
        )

    def to_exception(self) -> ManybuildError:
        return ManybuildError(self.message, *self.details, findings=self.findings)


class SharedCacheConfig(Struct, frozen=True, kw_only=True):
    """The builder's access to the shared cache."""

    url: str  # If empty, access is relayed through the client.
    writable: bool


class BuildRequest(_Message, frozen=True, kw_only=True):
    action: BuildAction
    recipes: list[Recipe]
    project: str
    metadata: ProjectMetadata
    sources: Sources
    environ: dict[str, str]  # Includes secrets, so a request is never written to a file.
    jobs: int | None
    profile: bool
    verify_cache: bool
    shared_cache: SharedCacheConfig | None


class Request(_Message, frozen=True, kw_only=True):
    """A request for a shared cache object or for a package solution.

    Only the client resolves packages, so all builders of a run install the same versions.
    """

    request_id: int
    conda: CondaRequest | None = None
    python: PythonRequest | None = None
    locked: bool = False
    object: _ObjectName | None = None


class Response(_Message, frozen=True, kw_only=True):
    request_id: int
    solution: Any = None
    # Not sent as a raw payload: podman intercepts some control characters in a container's input.
    content: bytes | None = None
    netrc: str = ""  # The netrc entries that a container requires to download the packages.
    error: ErrorMessage | None = None


class StepUpdate(_Message, frozen=True):
    """The start of a step. Its time is relative, since the two hosts have different clocks."""

    variant_id: str
    name: str
    age_seconds: float


class CountsUpdate(_Message, frozen=True):
    variant_id: str
    counts: CompileCounts


class ResultUpdate(_Message, frozen=True, kw_only=True):
    """A variant's last message."""

    variant_id: str
    status: VariantStatus
    seconds: float
    reused_from: str | None
    error: str
    findings: tuple[Finding, ...]
    manifests: list[Manifest]  # For the artifact chunks that were sent.


class LogChunk(_Message, frozen=True):
    """A message whose payload is appended to the variant's log."""

    variant_id: str


class ArtifactChunk(_Message, frozen=True):
    """A message whose payload is appended to the variant's artifact at `artifact_index`."""

    variant_id: str
    artifact_index: int


class ObjectUpload(_Message, frozen=True):
    """A message whose payload is a new object for the shared cache."""

    name: _ObjectName


class Notice(_Message, frozen=True):
    """A message to display to the user, such as a warning."""

    text: str


class ProfileData(_Message, frozen=True):
    monotonic_time: float
    records: list[CompileRecord]


class EnvironmentReady(_Message, frozen=True):
    """The variant's environment is set up, and remains available until the client disconnects."""

    directory: str
    env: dict[str, str]


VariantMessage = StepUpdate | CountsUpdate | LogChunk | ArtifactChunk | ResultUpdate
Message = (
    BuildRequest
    | Request
    | Response
    | VariantMessage
    | ObjectUpload
    | Notice
    | ProfileData
    | EnvironmentReady
    | ErrorMessage
)


def encode_message(message: Message, payload: bytes = b"") -> bytes:
    # msgspec's JSON encoder rejects file names that are not UTF-8.
    header = json.dumps([len(payload), msgspec.to_builtins(message, enc_hook=str)])
    return header.encode() + b"\n" + payload


class MessageReader:
    """An incremental decoder that accepts chunks of any size."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._header: tuple[int, Message] | None = None

    def decode_chunk(self, data: bytes) -> Iterator[tuple[Message, bytes]]:
        self._buffer += data
        if not self._header and b"\n" not in data:  # Avoid rescanning a long header.
            return
        while True:
            if not self._header and (end := self._buffer.find(b"\n")) >= 0:
                self._header = _decode_header(self._consume_bytes(end + 1))
            if not self._header or len(self._buffer) < self._header[0]:
                return
            (size, message), self._header = self._header, None
            yield message, self._consume_bytes(size)

    def _consume_bytes(self, size: int) -> bytes:
        content = bytes(self._buffer[:size])
        del self._buffer[:size]
        return content


def _decode_header(line: bytes) -> tuple[int, Message]:
    try:
        return msgspec.convert(
            json.loads(line), tuple[int, Message], dec_hook=lambda _, text: Path(text)
        )
    except ValueError, msgspec.ValidationError:
        excerpt = line[:200].decode(errors="replace").strip()
        raise ManybuildError("unexpected output in the builder's message stream", excerpt) from None
