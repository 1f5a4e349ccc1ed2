"""Describe an artifact's files and binaries for comparison."""

import re
import sys
from pathlib import Path

from manybuild.binary import artifact
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.diff.changes import ComparableValue

_METADATA_FIELD = re.compile(
    r"^(Name|Version|Tag|Requires-Dist|Requires-Python): (.*\S)", re.MULTILINE
)


def _normalize_path(path: str) -> str:
    """Replace the variant-specific parts of `path`, so that the files of two variants match."""
    path = re.sub(r"^[^/]+(\.dist-info|\.libs|\.data)/", r"*\1/", path)
    path = re.sub(r"\.(cpython-\w+-[\w-]+|abi3)\.so$", ".*.so", path)
    return re.sub(r"-[0-9a-f]{8}(?=\.so|\.\d)", "-*", path)


def describe_artifact(path: Path) -> dict[str, ComparableValue]:
    contents = artifact.read_artifact(path, with_symbols=True, max_code_bytes=sys.maxsize)
    is_single_binary = contents.kind == ArtifactKind.BINARY
    top_level_names = {member.path.partition("/")[0] for member in contents.members}
    # The name of an archive's single top-level directory contains the variant's label.
    root_prefix = (
        f"{top_level_names.pop()}/"
        if contents.kind in (ArtifactKind.ARCHIVE, ArtifactKind.SDIST) and len(top_level_names) == 1
        else ""
    )

    def normalize_member_path(member: str) -> str:
        return _normalize_path(member.removeprefix(root_prefix))

    description: dict[str, ComparableValue] = {"size": contents.size}
    if not is_single_binary:
        description["files"] = frozenset(
            normalize_member_path(member.path) for member in contents.members
        )
    fields = _METADATA_FIELD.findall(
        "\n".join(
            metadata.decode(errors="replace").partition("\n\n")[0]
            for metadata in contents.metadata.values()
        )
    )
    for field in dict(fields):
        description[field] = frozenset(value for field_name, value in fields if field_name == field)
    for binary in contents.binaries:
        properties: dict[str, ComparableValue] = {
            "size": binary.size,
            "architecture": binary.arch,
            "instruction sets": frozenset(binary.instruction_sets or ()),
            "GPU targets": tuple(binary.gpu_archs),
            "C++ ABI": binary.cxx_abi,
            "glibc": binary.min_glibc,
            "libstdc++": binary.min_glibcxx,
            "needed": frozenset(map(_normalize_path, binary.needed)),
            "search paths": binary.rpaths,
            "exported": binary.symbols.exported,
        }
        prefix = "" if is_single_binary else f"{normalize_member_path(binary.path)}: "
        description |= {prefix + key: value for key, value in properties.items()}
    return description
