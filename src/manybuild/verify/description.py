"""Parse the properties that an artifact declares in its file name and metadata."""

import re
from email.message import Message
from email.parser import BytesHeaderParser

import msgspec
from msgspec import Struct
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from manybuild.binary import manylinux
from manybuild.binary.artifact import Artifact
from manybuild.binary.artifact_kind import ArtifactKind

_CONDA_ARCHS = {"64": "x86_64", "32": "i686"}
_ARCH = re.compile(r"(?<![a-z0-9])(x86_64|aarch64|ppc64le|s390x|i686|armv7l|riscv64)(?![a-z0-9])")


class CondaIndex(Struct, frozen=True):
    name: str
    version: str
    build: str
    subdir: str = ""
    depends: tuple[str, ...] = ()


class DeclaredMetadata(Struct, frozen=True, kw_only=True):
    name: str = ""
    label: str = ""  # The part of the name that distinguishes variants.
    archs: frozenset[str] | None = None  # Empty if platform-independent, and None if undeclared.
    min_glibc: str | None = None
    uses_musl: bool = False
    python_tags: frozenset[tuple[str, str]] = frozenset()  # Interpreter and ABI tags.
    requires: frozenset[str] = frozenset()  # Package names, including those of extras.


def read_declared_metadata(artifact: Artifact) -> DeclaredMetadata:
    """Return the metadata of `artifact` without invalid fields, which `check_metadata` reports."""
    if artifact.kind == ArtifactKind.WHEEL:
        return _read_wheel_metadata(artifact)
    if artifact.kind == ArtifactKind.CONDA:
        return _read_conda_metadata(artifact)
    if artifact.kind == ArtifactKind.BINARY:
        return DeclaredMetadata()
    name = artifact.path.name.lower()
    archs, tag = _ARCH.findall(name), re.search(r"manylinux\w+", name)
    glibc = manylinux.get_tag_glibc_version(f"{tag[0]}_") if tag else None
    return DeclaredMetadata(label=name, archs=frozenset(archs) or None, min_glibc=glibc)


def read_wheel_headers(artifact: Artifact, name: str) -> Message:
    """Parse the file `name`, METADATA or WHEEL. The result is empty if the file is missing."""
    contents = (text for path, text in artifact.metadata.items() if path.endswith(f"-info/{name}"))
    return BytesHeaderParser().parsebytes(next(contents, b""))


def read_conda_index(artifact: Artifact) -> CondaIndex | None:
    try:
        return msgspec.json.decode(artifact.metadata["info/index.json"], type=CondaIndex)
    except KeyError, msgspec.DecodeError, UnicodeError:
        return None


def _parse_requirement_names(requirements: list[str] | tuple[str, ...]) -> frozenset[str]:
    matches = (re.match(r"[\w.-]+", str(line)) for line in requirements)
    return frozenset(canonicalize_name(match[0]) for match in matches if match)


def _read_wheel_metadata(artifact: Artifact) -> DeclaredMetadata:
    try:
        name, version, _, tags = parse_wheel_filename(artifact.path.name)
    except InvalidWheelFilename:
        return DeclaredMetadata()
    platforms = {tag.platform for tag in tags} - {"any"}
    glibc_versions = [
        glibc_version
        for platform in platforms
        if (glibc_version := manylinux.get_tag_glibc_version(platform))
    ]
    return DeclaredMetadata(
        name=name,
        label=version.local or "",
        archs=frozenset(re.sub(r"^\w*?linux(\d+|_\d+_\d+)?_", "", p) for p in platforms),
        min_glibc=min(glibc_versions, key=manylinux.get_version_sort_key, default=None),
        uses_musl=any(platform.startswith("musllinux") for platform in platforms),
        python_tags=frozenset((tag.interpreter, tag.abi) for tag in tags),
        requires=_parse_requirement_names(
            read_wheel_headers(artifact, "METADATA").get_all("Requires-Dist", [])
        ),
    )


def _read_conda_metadata(artifact: Artifact) -> DeclaredMetadata:
    if not (index := read_conda_index(artifact)):
        return DeclaredMetadata()
    depends, arch = "\n".join(index.depends), index.subdir.removeprefix("linux-")
    glibc_versions = re.findall(r"^__glibc *>=(\d+\.\d+)", depends, re.MULTILINE)
    python_abis = re.findall(r"^python_abi .*_(cp\d+t?)$", depends, re.MULTILINE)
    archs = frozenset([] if arch == "noarch" else [_CONDA_ARCHS.get(arch, arch)])
    return DeclaredMetadata(
        name=canonicalize_name(index.name),
        label=f"{index.version.partition('+')[2]}.{index.build}".lower(),
        archs=archs if index.subdir else None,
        min_glibc=max(glibc_versions, key=manylinux.get_version_sort_key, default=None),
        python_tags=frozenset((abi.removesuffix("t"), abi) for abi in python_abis),
        requires=_parse_requirement_names(index.depends),
    )
