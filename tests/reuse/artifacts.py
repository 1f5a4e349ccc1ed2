"""Read and compare wheels and archives."""

import hashlib
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Artifact:
    """`member_digests` is by path, excluding an archive's top directory, which has the version."""

    file_name: str
    digest: str
    member_digests: dict[str, str]

    def get_unit_digests(self, feature_name: str) -> list[str]:
        return [
            digest
            for path, digest in self.member_digests.items()
            if get_unit_name(path) == feature_name
        ]


def get_unit_name(member_path: str) -> str:
    """Return `lto` for `lib/lto.o`, `lib/liblto.so` or `lto.cpython-312-x86_64-linux-gnu.so`."""
    return PurePosixPath(member_path).name.partition(".")[0].removeprefix("lib")


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_artifact(path: Path) -> Artifact:
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            members = {name: wheel.read(name) for name in wheel.namelist()}
    else:
        with tarfile.open(path) as archive:
            members = {
                member.name.partition("/")[2]: archive.extractfile(member).read()
                for member in archive
                if member.isfile()
            }
    digests = {name: compute_digest(content) for name, content in members.items()}
    return Artifact(path.name, compute_digest(path.read_bytes()), digests)


def list_differences(first: Artifact, second: Artifact) -> list[str]:
    """Return the differing members. The list is empty only for equal names and bytes."""
    differences = [
        path
        for path in sorted(first.member_digests | second.member_digests)
        if first.member_digests.get(path) != second.member_digests.get(path)
    ]
    if first.file_name != second.file_name:
        differences.append(f"(file name: {first.file_name} and {second.file_name})")
    if not differences and first.digest != second.digest:
        differences.append("(archive metadata)")
    return differences
