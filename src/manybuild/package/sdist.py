"""Create a reproducible sdist with the release's name and version, and no variant's label."""

import os
import re
import shutil
import tarfile
import time
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.utils import canonicalize_name
lazy import tomlkit

from manybuild.errors import ManybuildError
from manybuild.package import naming, relocate, tarball
from manybuild.package.secret_scan import reject_secrets
from manybuild.package.staging import get_nightly_timestamp
from manybuild.project.metadata import ProjectMetadata
from manybuild.util.files import hash_file
from manybuild.workspace.workspace import Workspace


def extract_sdist(path: Path, directory: Path) -> Path:
    """Extract the sdist at `path` into `directory`, and return its top-level directory."""
    now = int(time.time())

    def filter_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
        # With an epoch in the future, ninja would rerun CMake until its retry limit.
        return tarfile.data_filter(member.replace(mtime=now), destination)

    try:
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter=filter_member)
        (root,) = directory.iterdir()
    except (tarfile.TarError, ValueError) as error:
        raise ManybuildError(f"the backend's {path.name} is not an sdist", str(error)) from None
    if not (root / "PKG-INFO").is_file():
        raise ManybuildError(f"the backend's {path.name} is not an sdist", "PKG-INFO is missing.")
    return root


def make_sdist(backend_sdist: Path, workspace: Workspace, project: ProjectMetadata) -> Path:
    """Repack `backend_sdist`, whose times, owners and member order vary between builds."""
    directory = workspace.directory / "sdist"
    root = extract_sdist(backend_sdist, directory / "files")
    if project.build_tool == "meson":
        _apply_uncommitted_changes(root, workspace)
    headers = BytesHeaderParser().parsebytes((root / "PKG-INFO").read_bytes())
    backend_name, backend_version = headers["Name"], headers["Version"]
    name, version = naming.resolve_name_and_version(
        backend_name,
        backend_version,
        workspace.recipe,
        get_nightly_timestamp(workspace.source_date_epoch),
    )
    is_same_version = naming.try_parse_version(version) == naming.try_parse_version(backend_version)
    if name != backend_name or not is_same_version:
        _rename_pkg_info(root / "PKG-INFO", backend_name, name, version)
        _rename_pyproject(root / "pyproject.toml", project, name, version)
    _replace_build_paths(root, workspace)
    stem = f"{canonicalize_name(name).replace('-', '_')}-{version}"
    path = tarball.write_tar_gz(
        directory / f"{stem}.tar.gz", root, stem, workspace.source_date_epoch, workspace.jobs
    )
    reject_secrets(path, workspace.recipe.build.secrets)
    return path


def _apply_uncommitted_changes(root: Path, workspace: Workspace) -> None:
    """Update the files in `root` that the checkout or `build.before` has modified or deleted.

    `meson dist` archives the commit, whereas the wheels are built from the working tree. The other
    files retain the changes of the project's dist scripts.
    """
    sources = workspace.sources
    for path in relocate.list_files(root):
        name = str(sources.subdirectory / path.relative_to(root))
        source_path = workspace.source_directory / name
        is_uncommitted = name in sources.modified_files
        if path.is_symlink() or not (is_uncommitted or name in sources.files):
            continue
        if not source_path.exists():
            path.unlink()
        elif is_uncommitted or hash_file(source_path) != sources.files[name].removesuffix("x"):
            shutil.copy(source_path, path)


def _replace_build_paths(root: Path, workspace: Workspace) -> None:
    """Anonymize build paths in the generated text files below `root`, such as Cython's output."""
    prefix_map = {
        workspace.directory: b"/manybuild/build",
        workspace.environments.cache.root: b"/manybuild",
    }
    for path in relocate.list_files(root):
        name = str(workspace.sources.subdirectory / path.relative_to(root))
        if name in workspace.sources.files or path.is_symlink():
            continue
        content = original = path.read_bytes()
        for directory, replacement in prefix_map.items():
            content = content.replace(os.fsencode(f"{directory}/"), replacement + b"/")
        if content != original and b"\0" not in original:
            path.write_bytes(content)


def _rename_pkg_info(path: Path, old_name: str, name: str, version: str) -> None:
    head, *body = re.split(r"(\r?\n\r?\n)", os.fsdecode(path.read_bytes()), maxsplit=1)
    head = re.sub(r"(?m)^Name:.*", f"Name: {name}", head)
    head = re.sub(r"(?m)^Version:.*", f"Version: {version}", head)
    head = re.sub(
        r"(?m)(?<=^Requires-Dist: ).*",
        lambda match: naming.rename_requirement(match[0], old_name, name),
        head,
    )
    path.write_bytes(os.fsencode("".join([head, *body])))


def _rename_pyproject(path: Path, project: ProjectMetadata, name: str, version: str) -> None:
    """Write `name` and `version` into the pyproject.toml at `path`.

    pip rejects an sdist whose file name differs in name or version from the wheel that it builds.
    """
    if not project.name or not path.is_file():
        return
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    table = document["project"]
    assert isinstance(table, dict)
    table["name"] = name
    # Other backends reject a static version with their version provider, and most read PKG-INFO.
    if project.build_tool in ("setuptools", "meson") and "version" in table.get("dynamic", ()):
        table["dynamic"].remove("version")
    if "version" not in table.get("dynamic", ()):
        table["version"] = version
    for requirements in table.get("optional-dependencies", {}).values():
        for index, requirement in enumerate(requirements):
            requirements[index] = naming.rename_requirement(requirement, project.name, name)
    path.write_text(tomlkit.dumps(document), encoding="utf-8")
