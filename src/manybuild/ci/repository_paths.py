"""Locate the project within the repository that runs its pipeline."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from manybuild.platforms.linux import CONDA_SUBDIRS
from manybuild.project import git
from manybuild.project.locate import Project
from manybuild.toolchain.lockfile import Lockfile


class RepositoryPaths(Struct, frozen=True, kw_only=True):
    """The project and its settings, as paths and arguments relative to the repository root."""

    root: Path
    project: str
    config: str | None = None
    assignments: Sequence[str] = ()  # For `--set`.
    only_globs: Sequence[str] = ()
    is_local_directory: bool = True
    uses_lfs: bool = False
    # A lock file is valid only for the platforms that it was created on.
    arm_can_build: bool = True

    def list_external_paths(self) -> list[str]:
        """Return the project and configuration paths that are outside the repository root."""
        return [path for path in (self.project, self.config) if path and os.path.isabs(path)]


def find_repository_paths(
    project: Project,
    project_argument: str,
    config: Path | None,
    assignments: Sequence[str],
    only_globs: Sequence[str],
    lockfile: Lockfile | None,
) -> RepositoryPaths:
    """Return the paths of `project`. For an sdist or a git URL, use the current repository."""
    root = git.find_checkout_root(project.base_directory) or project.base_directory
    attributes = root / ".gitattributes"
    # Credentials are removed from a URL, except for the user name that SSH requires.
    origin = (
        project_argument
        if project_argument.removeprefix("git+").startswith("ssh://git@")
        else project.origin
    )
    return RepositoryPaths(
        root=root,
        project=_format_relative_path(project.origin, root)
        if os.path.isabs(project.origin)
        else origin,
        config=_format_relative_path(config, root) if config else None,
        assignments=assignments,
        only_globs=only_globs,
        is_local_directory=project.is_local_directory,
        uses_lfs=attributes.is_file() and b"filter=lfs" in attributes.read_bytes(),
        arm_can_build=not lockfile
        or any((r.part, r.platform) == ("tools", CONDA_SUBDIRS["aarch64"]) for r in lockfile.conda),
    )


def _format_relative_path(raw_path: str | Path, root: Path) -> str:
    path = Path(raw_path).resolve()
    name = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    return f"./{name}" if name.startswith(("-", "~")) else name
