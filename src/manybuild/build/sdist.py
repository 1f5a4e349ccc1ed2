"""Build the sdist in a variant's workspace, and check it by building a wheel from it."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from manybuild.artifacts.manifest import SDIST_TEST
from manybuild.backends import pep517
from manybuild.binary import artifact as artifacts
from manybuild.build.verification import VerificationResult, run_checks
from manybuild.errors import ManybuildError, create_diagnosed_error, format_truncated_list
from manybuild.package import sdist
from manybuild.project.metadata import ProjectMetadata
from manybuild.testing import runner as testing
from manybuild.util.files import remove_tree
from manybuild.verify import runner
from manybuild.verify.context import CheckContext
from manybuild.workspace.workspace import Workspace

_INCOMPLETE_SDIST_FIX = (
    "Add the missing files to the sdist: in MANIFEST.in for setuptools, in sdist.include for "
    "scikit-build-core. An sdist has no git history, and no file outside the project's directory."
)


def copy_sources(workspace: Workspace) -> None:
    """Copy the sources after `build.before`, since the wheel build adds files to them."""
    shutil.copytree(workspace.source_directory, _get_saved_directory(workspace), symlinks=True)


def build_sdist(
    wheel: Path, workspace: Workspace, project: ProjectMetadata
) -> tuple[Path, VerificationResult]:
    """Return the sdist's path and verification result. `wheel` was built from the checkout.

    The extracted sdist replaces the sources in `workspace`, and a second wheel is built from it.
    Both builds use the same path, so every compile of the second is an object cache hit.
    """
    backend, verification = pep517.Pep517Backend(workspace, project), VerificationResult([], [], {})
    expected = artifacts.read_artifact(wheel, with_symbols=True)
    _remove_build_state(workspace)
    _get_saved_directory(workspace).rename(workspace.source_directory)
    path = sdist.make_sdist(backend.build_sdist(), workspace, project)
    run_checks(
        CheckContext(artifacts.read_artifact(path), workspace.recipe),
        runner.SDIST_CHECKS,
        workspace,
        verification,
    )

    _remove_build_state(workspace)
    workspace.project_directory.parent.mkdir(parents=True, exist_ok=True)
    sdist.extract_sdist(path, workspace.directory / "sdist/check").rename(
        workspace.project_directory
    )
    workspace.log.write_line(f"manybuild: building a wheel from {path.name}")
    log_offset = workspace.log.path.stat().st_size
    with testing.record_timed_test(verification.records, workspace.recipe, SDIST_TEST):
        try:
            rebuilt = backend.build_project().path
        except ManybuildError as error:
            names = format_truncated_list(_list_missing_sources(workspace, log_offset))
            reason = f"it is missing {names}" if names else str(error)
            evidence = f"the checkout builds, and {path.name} does not: {reason}"
            raise create_diagnosed_error(
                "sdist-incomplete", evidence, _INCOMPLETE_SDIST_FIX
            ) from None
        _require_same_release(path, rebuilt)
        if missing := format_truncated_list(
            _list_missing_contents(expected, artifacts.read_artifact(rebuilt, with_symbols=True))
        ):
            evidence = f"the wheel built from {path.name} is missing {missing}"
            raise create_diagnosed_error("sdist-incomplete", evidence, _INCOMPLETE_SDIST_FIX)
    return path, verification


def _get_saved_directory(workspace: Workspace) -> Path:
    return workspace.directory / "sdist-sources"


def _remove_build_state(workspace: Workspace) -> None:
    for directory in (
        workspace.source_directory,
        workspace.build_directory,
        workspace.directory / "built",
    ):
        remove_tree(directory)


def _list_missing_sources(workspace: Workspace, log_offset: int) -> list[str]:
    """Return the checkout's files missing from the sdist and logged after `log_offset`."""
    with workspace.log.path.open("rb") as file:
        file.seek(log_offset)
        log_text = os.fsdecode(file.read())
    tokens = {token.rstrip(".") for token in re.findall(r"[\w.+-]+", log_text)}
    return [
        name
        for name in workspace.sources.files
        if os.path.basename(name) in tokens and not (workspace.source_directory / name).exists()
    ]


def _require_same_release(path: Path, wheel: Path) -> None:
    name, version = parse_sdist_filename(path.name)
    if (name, version) != parse_wheel_filename(wheel.name)[:2]:
        raise create_diagnosed_error(
            "metadata-mismatch",
            f"{path.name} builds {wheel.name}, so pip would reject it",
            f"Declare the name {name} and the version {version} without "
            "git, as in pyproject.toml's [project] table, or remove sdist from package.outputs.",
        )


def _list_missing_contents(
    expected: artifacts.Artifact, actual: artifacts.Artifact
) -> Iterator[str]:
    """Yield the files and symbol definitions of `expected` that are missing from `actual`.

    A build succeeds even if a source glob matches fewer files, so it does not report these
    omissions.
    """

    def list_paths(wheel: artifacts.Artifact) -> set[str]:
        paths = (re.sub(r"^[^/]+\.(data|dist-info)/", r"*.\1/", m.path) for m in wheel.members)
        return {path for path in paths if not path.startswith("*.dist-info/")}

    yield from sorted(list_paths(expected) - list_paths(actual))
    exported = {binary.path: binary.symbols.exported for binary in expected.binaries}
    for binary in actual.binaries:
        undefined = binary.symbols.imported.keys() & exported.get(binary.path, frozenset())
        yield from (f"the symbol {symbol} in {binary.path}" for symbol in sorted(undefined))
