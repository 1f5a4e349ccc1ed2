"""Bundle a run's source snapshot so that it is independent of the user's checkout."""

import io
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from manybuild.build.open_session import SNAPSHOT_DIRECTORY
from manybuild.build.session import BuildSession
from manybuild.project import git
from manybuild.project.snapshot import Sources
from manybuild.util import process
from manybuild.util.files import remove_tree

# Outside the source tree, which is copied for each variant.
_OBJECTS_DIRECTORY = ".history"
# Sufficient for version computation, `git log` and `git diff`: blobs of older commits are omitted.
_REV_LIST_SELECTIONS = (["--all", "--filter=blob:none"], ["--indexed-objects", "--no-walk", "HEAD"])


@contextmanager
def create_source_bundle(session: BuildSession) -> Iterator[Path]:
    """Yield the bundle's directory. After the block, the run's snapshot has no git objects."""
    bundle_directory = session.checkout.get_snapshot().parent
    if session.checkout.is_remote:
        yield bundle_directory
        return
    remove_tree(bundle_directory / _OBJECTS_DIRECTORY)
    try:
        for repository, objects_directory in _list_repositories(session.sources, bundle_directory):
            _pack_objects(repository, objects_directory)
        yield bundle_directory
    finally:
        remove_tree(bundle_directory / _OBJECTS_DIRECTORY)


def _list_repositories(sources: Sources, bundle_directory: Path) -> Iterator[tuple[Path, Path]]:
    for index, name in enumerate(sources.repositories):
        yield (
            bundle_directory / SNAPSHOT_DIRECTORY / name,
            bundle_directory / _OBJECTS_DIRECTORY / str(index),
        )


def _pack_objects(repository: Path, objects_directory: Path) -> None:
    def run_git(*arguments: str | Path, input: str = "") -> str:
        command = ["git", *arguments]
        return process.check_output(command, cwd=repository, env=git.get_git_env(), input=input)

    # A partial clone omits objects, and a new repository has no HEAD.
    rev_list_args = ("rev-list", "--objects", "--no-object-names", "--missing=allow-any")
    object_ids = "".join(
        run_git(*rev_list_args, "--ignore-missing", *selection)
        for selection in _REV_LIST_SELECTIONS
    )
    (objects_directory / "pack").mkdir(parents=True)
    run_git(
        "pack-objects", "--quiet", "--window=0", objects_directory / "pack/pack", input=object_ids
    )


def attach_git_objects(sources: Sources, bundle_directory: Path) -> Path:
    """Add the objects in `bundle_directory` as git alternates, and return the source root."""
    for repository, objects_directory in _list_repositories(sources, bundle_directory):
        (repository / ".git/objects/info/alternates").write_bytes(
            os.fsencode(objects_directory) + b"\n"
        )
    return bundle_directory / SNAPSHOT_DIRECTORY


def archive_source_bundle(bundle_directory: Path) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz", compresslevel=1) as archive:
        for name in (SNAPSHOT_DIRECTORY, _OBJECTS_DIRECTORY):
            if (bundle_directory / name).exists():
                archive.add(bundle_directory / name, name)
    return stream.getvalue()
