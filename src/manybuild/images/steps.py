"""The steps that a Dockerfile passes to `manybuild container install`."""

import msgspec
from msgspec import Struct, field

from manybuild import __version__
from manybuild.errors import UsageError
from manybuild.toolchain.requests import CondaRequest, PythonRequest


class _Step(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag_field="step"):
    """The base class of steps. Each tag includes the format version."""


class ToolStep(_Step, frozen=True, tag="tool-1"):
    """Install manybuild itself, with a private Python, git and CA bundle."""


class ToolchainStep(_Step, frozen=True, tag="toolchain-1"):
    conda: CondaRequest
    python: PythonRequest | None = None
    lock: str = ""


class ArtifactStep(_Step, frozen=True, tag="artifact-1"):
    directory: str = field(name="folder")
    variant: str
    # None if the project is named only after the directory that it was built in.
    project: str | None = None
    python: str | None = None
    outputs: tuple[str, ...] = ()


Step = ToolStep | ToolchainStep | ArtifactStep


def parse_step(step_json: str) -> Step:
    try:
        step: Step = msgspec.json.decode(step_json, type=Step)
    except msgspec.DecodeError as error:
        raise UsageError(
            f"manybuild {__version__} does not support this step: {error}",
            "Set ci.install to the manybuild version that wrote the Dockerfile.",
        ) from None
    return step
