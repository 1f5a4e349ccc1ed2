"""Check an sdist's metadata against its file name."""

from email.parser import BytesHeaderParser

from packaging.utils import canonicalize_name, canonicalize_version

from manybuild.errors import Finding
from manybuild.verify.context import CheckContext, Findings


def check_metadata(context: CheckContext) -> Findings:
    artifact = context.artifact
    root = artifact.path.name.removesuffix(".tar.gz")
    headers = BytesHeaderParser().parsebytes(artifact.metadata[f"{root}/PKG-INFO"])
    declared = (str(headers.get("Name", "")), str(headers.get("Version", "")))
    name, _, version = root.rpartition("-")
    problems = []
    if _normalize_release(*declared) != _normalize_release(name, version):
        problems.append(
            f"the file name specifies {name} {version}, and PKG-INFO specifies {' '.join(declared)}"
        )
    if outside_paths := [m.path for m in artifact.members if not m.path.startswith(f"{root}/")]:
        problems.append(f"{outside_paths[0]} is outside its top-level directory {root}")
    for problem in problems:
        yield Finding(cause="metadata-mismatch", evidence=problem, fix="Rebuild the sdist.")


def _normalize_release(name: str, version: str) -> tuple[str, str]:
    return canonicalize_name(name), canonicalize_version(version)
