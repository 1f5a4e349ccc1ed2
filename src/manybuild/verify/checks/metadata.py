"""Check that an artifact's name, metadata and file list are consistent."""

import base64
import csv
import re
from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from packaging.tags import parse_tag
from packaging.utils import (
    InvalidWheelFilename,
    canonicalize_name,
    canonicalize_version,
    parse_wheel_filename,
)

from manybuild.binary.artifact import ArchiveMember, Artifact
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.errors import Finding, format_truncated_list
from manybuild.verify import description
from manybuild.verify.context import CheckContext, Findings

# Each file's SHA-256 and size, if recorded.
_FileRecords = dict[str, tuple[str | None, int | None]]


class _CondaPath(Struct, rename={"path": "_path"}):
    path: str
    sha256: str | None = None
    size_in_bytes: int | None = None
    path_type: str = "hardlink"


class _CondaPaths(Struct):
    paths: list[_CondaPath]


def check_metadata(context: CheckContext) -> Findings:
    artifact, label = context.artifact, context.expectations.label
    name_problems = list(
        _find_wheel_name_problems(artifact)
        if artifact.kind == ArtifactKind.WHEEL
        else _find_conda_name_problems(artifact)
    )
    if label.replace(".", "") not in re.sub(r"[-_+.]", "", artifact.path.name.lower()):
        name_problems.append(f"the file name is missing the variant's label, {label}")
    for problem in name_problems:
        yield Finding(
            cause="metadata-mismatch",
            evidence=problem,
            fix="Some tools use the metadata, and others reject the file. Build it with the "
            "intended name instead of renaming it.",
        )
    for problem in (
        _find_wheel_record_problems(artifact)
        if artifact.kind == ArtifactKind.WHEEL
        else _find_conda_record_problems(artifact)
    ):
        yield Finding(
            cause="record-mismatch",
            evidence=problem,
            fix="The artifact was modified after packing. Rebuild it, or repack it with a tool "
            "that updates the file list, such as `wheel pack`.",
        )


def _normalize_name_and_version(name: str, version: str) -> tuple[str, str]:
    return canonicalize_name(name), canonicalize_version(version)


def _find_wheel_name_problems(artifact: Artifact) -> Iterator[str]:
    try:
        name, version, _, tags = parse_wheel_filename(artifact.path.name)
    except InvalidWheelFilename as error:
        yield str(error)
        return
    top_directories = {
        member.path.partition("/")[0] for member in artifact.members if "/" in member.path
    }
    dist_info_directories = sorted(
        directory for directory in top_directories if directory.endswith(".dist-info")
    )
    if len(dist_info_directories) != 1:
        yield (
            "expected exactly one .dist-info directory, found "
            f"{format_truncated_list(dist_info_directories) or 'none'}"
        )
        return
    if missing_files := [
        n
        for n in ("METADATA", "WHEEL")
        if f"{dist_info_directories[0]}/{n}" not in artifact.metadata
    ]:
        yield f"{dist_info_directories[0]} is missing {format_truncated_list(missing_files)}"
        return
    headers = description.read_wheel_headers(artifact, "METADATA")
    declarations = {"METADATA": (str(headers["Name"]), str(headers["Version"]))}
    for directory in (
        dist_info_directories[0],
        *sorted(
            directory for directory in top_directories if re.fullmatch(r".+-.+\.data", directory)
        ),
    ):
        declarations[f"the directory {directory}"] = directory.rpartition(".")[0].rpartition("-")[
            ::2
        ]
    for location, name_and_version in declarations.items():
        if _normalize_name_and_version(*name_and_version) != _normalize_name_and_version(
            name, str(version)
        ):
            yield (
                f"the file name specifies {name} {version}, and {location} specifies "
                f"{' '.join(name_and_version)}"
            )
    lines = [
        str(t).strip() for t in description.read_wheel_headers(artifact, "WHEEL").get_all("Tag", [])
    ]
    try:
        declared_tags = {tag for line in lines for tag in parse_tag(line)}
    except ValueError:
        declared_tags = set()
    if declared_tags != tags:
        filename_tags = format_truncated_list(sorted(map(str, tags)))
        yield (
            f"the file name has the tag {filename_tags}, and WHEEL has "
            f"{format_truncated_list(lines) or 'none'}"
        )


def _find_wheel_record_problems(artifact: Artifact) -> Iterator[str]:
    path = next((path for path in artifact.metadata if path.endswith("-info/RECORD")), None)
    if not path:
        yield "the wheel has no RECORD"
        return
    records: _FileRecords = {}
    try:
        for name, digest, size in filter(
            None, csv.reader(artifact.metadata[path].decode().splitlines())
        ):
            algorithm, _, encoded = digest.partition("=")
            sha256 = (
                base64.urlsafe_b64decode(encoded + "==").hex() if algorithm == "sha256" else None
            )
            if not name.endswith("/"):
                # Only RECORD itself may omit its hash.
                records[name] = (
                    sha256 if digest or name == path else "",
                    int(size) if size else None,
                )
    except ValueError, csv.Error:
        yield "RECORD is not a list of paths, hashes and sizes"
        return
    signatures = (f"{path}.jws", f"{path}.p7s")
    yield from _compare_records(
        "RECORD", records, [m for m in artifact.members if m.path not in signatures]
    )


def _find_conda_name_problems(artifact: Artifact) -> Iterator[str]:
    if not (index := description.read_conda_index(artifact)):
        yield "info/index.json is missing, or omits name, version or build"
    elif not artifact.path.name.startswith(stem := f"{index.name}-{index.version}-{index.build}."):
        yield f"the file name is {artifact.path.name}, and info/index.json specifies {stem[:-1]}"


def _find_conda_record_problems(artifact: Artifact) -> Iterator[str]:
    if "info/paths.json" not in artifact.metadata:  # Packages from before 2017 have no hashes.
        return
    try:
        paths = msgspec.json.decode(artifact.metadata["info/paths.json"], type=_CondaPaths).paths
    except msgspec.DecodeError, UnicodeError:
        yield "info/paths.json is not a list of paths"
        return
    records = {p.path: (p.sha256, p.size_in_bytes) for p in paths if p.path_type != "directory"}
    members = [m for m in artifact.members if m.path in records or not m.path.startswith("info/")]
    yield from _compare_records("info/paths.json", records, members)


def _compare_records(
    record_file_name: str, records: _FileRecords, members: list[ArchiveMember]
) -> Iterator[str]:
    def differs_from_record(member: ArchiveMember) -> bool:
        sha256, size = records.get(member.path, (None, None))
        return sha256 not in (None, member.sha256) or size not in (None, member.size)

    path_counts = Counter(member.path for member in members)
    problems = {
        "the archive contains more than one {}": [path for path, n in path_counts.items() if n > 1],
        record_file_name + " does not list {}": [
            path for path in path_counts if path not in records
        ],
        record_file_name + " lists {}, which is not in the archive": [
            p for p in records if p not in path_counts
        ],
        record_file_name + " has a different hash or size for {}": [
            member.path
            for member in members
            if member.link_target is None and differs_from_record(member)
        ],
    }
    yield from (
        template.format(format_truncated_list(paths))
        for template, paths in problems.items()
        if paths
    )
