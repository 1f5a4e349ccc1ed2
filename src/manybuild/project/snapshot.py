"""Scan and hash the source files that a build may read, and copy them to a snapshot."""

import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field

from manybuild.cache.inventory import COMPLETE_MARKER
from manybuild.errors import ManybuildError
from manybuild.project import git
from manybuild.project.locate import Project
from manybuild.project.output_filter import OutputFilter
from manybuild.project.worktree import WorkTree, WorkTreeChanges, update_copied_index
from manybuild.util.files import hash_file, hash_value, remove_tree

# These files affect an artifact only through its recipe and toolchain, so an edit for one variant
# leaves the others up to date.
_CONFIG_FILENAMES = ("manybuild.toml", "manybuild.lock", "manybuild.times")


class Sources(Struct, frozen=True, kw_only=True):
    root: Path  # The checkout root: a package in a subdirectory may use files outside it.
    subdirectory: Path = field(name="subfolder")
    files: dict[str, str]  # Relative path to content hash, with "x" appended if executable.
    symlinks: dict[str, str] = field(name="links")
    # Directories that may be empty, such as a submodule that is not checked out.
    directories: list[str] = field(name="folders")
    repositories: list[str]  # The root and its submodules.
    head: git.GitHead | None
    digest: str
    modified_files: list[str]  # Files that differ from the commit; empty without a commit.
    changes: dict[str, WorkTreeChanges]  # By repository.

    def list_modified_sources(self) -> list[str]:
        """Return `modified_files`, excluding the configuration files that `digest` omits."""
        configuration_files = _get_configuration_files(self.subdirectory)
        return [name for name in self.modified_files if name not in configuration_files]


def scan_sources(
    project: Project, excluded_directories: Iterable[Path], project_name: str | None = None
) -> Sources:
    """Hash the files of `project`, excluding untracked files in `excluded_directories`.

    `project_name` is the declared name, which identifies the project's other output directories.
    """
    checkout_root = None if project.is_sdist else git.find_checkout_root(project.directory)
    root = checkout_root or project.directory
    subdirectory = project.directory.relative_to(root)
    scanner = _SourceScanner(
        root, OutputFilter(root, subdirectory, excluded_directories, project_name)
    )
    if checkout_root:
        scanner.scan_repository("")
    else:
        scanner.scan_directory("", None)
    configuration_files = _get_configuration_files(subdirectory)
    hashed_files = sorted(
        item for item in scanner.files.items() if item[0] not in configuration_files
    )
    changes = {name: worktree.get_changes() for name, worktree in scanner.worktrees.items()}
    has_tracked_changes = any(change.has_tracked_changes for change in changes.values())
    head = git.read_head(checkout_root, dirty=has_tracked_changes) if checkout_root else None
    modified_files = (
        os.path.join(repository, name)
        for repository, change in changes.items()
        for name in change.modified_paths
    )
    return Sources(
        root=root,
        subdirectory=subdirectory,
        files=scanner.files,
        symlinks=scanner.symlinks,
        directories=scanner.directories,
        repositories=list(changes),
        head=head,
        digest=hash_value(
            ascii((hashed_files, sorted(scanner.symlinks.items()), str(subdirectory)))
        ),
        modified_files=sorted(modified_files) if head else [],
        changes=changes,
    )


def _get_configuration_files(subdirectory: Path) -> set[str]:
    return {str(subdirectory / name) for name in _CONFIG_FILENAMES}


def _format_fingerprint(sha256: str, mode: int) -> str:
    return f"{sha256}x" if mode & stat.S_IXUSR else sha256


def _compute_fingerprint(path: str) -> str:
    return _format_fingerprint(hash_file(path), os.stat(path).st_mode)


class _SourceScanner:
    """A collector of source files and their hashes. Names are relative to `root`.

    A `repository` parameter specifies the repository that a path belongs to. It is None without
    git, and under a symlink that points outside the checkout.
    """

    def __init__(self, root: Path, output_filter: OutputFilter) -> None:
        self._root, self._output_filter = root, output_filter
        self._symlink_stack: list[Path] = []
        self.files: dict[str, str] = {}
        self.symlinks: dict[str, str] = {}
        self.directories: list[str] = []
        self.worktrees: dict[str, WorkTree] = {}

    def scan_repository(self, name: str) -> None:
        self.directories.append(name)
        self.worktrees[name] = worktree = WorkTree(self._root / name)
        prefix = os.path.join(name, "")
        tracked_files = {prefix + child for child in worktree.list_tracked_paths()}
        committed_outputs = self._output_filter.find_committed_outputs(tracked_files)
        for entry in committed_outputs:
            worktree.exclude_path(entry.removeprefix(prefix))
        for entry in (prefix + child for child in worktree.statuses):
            if entry not in committed_outputs and (
                entry in tracked_files or not self._is_output(entry)
            ):
                self._scan_entry(entry, name)

    def scan_directory(self, name: str, repository: str | None) -> None:
        if self._output_filter.find_output_directory(name):
            return
        self.directories.append(name)
        for child in os.listdir(self._root / name):
            if child not in (".git", COMPLETE_MARKER):
                self._scan_entry(os.path.join(name, child), repository)

    def _is_output(self, name: str) -> bool:
        """Return whether the path `name` is in an output directory.

        git lists a nested repository as one path, which may itself be an output directory.
        """
        directory = name if os.path.isdir(f"{self._root}/{name}") else os.path.dirname(name)
        return bool(self._output_filter.find_output_directory(directory))

    def _scan_entry(self, name: str, repository: str | None) -> None:
        path = f"{self._root}/{name}"
        try:
            status = os.lstat(path)
        except FileNotFoundError, NotADirectoryError:
            return  # Tracked, and deleted without a commit.
        worktree = None if repository is None else self.worktrees[repository]
        child = name[len(repository) + 1 :] if repository else name
        if stat.S_ISREG(status.st_mode):
            sha256 = worktree.add_file(child, path, status) if worktree else hash_file(path)
            self.files[name] = _format_fingerprint(sha256, status.st_mode)
        elif stat.S_ISLNK(status.st_mode):
            is_copied = self._scan_symlink(name, Path(os.path.realpath(path)))
            if worktree:
                worktree.add_symlink(
                    child, copied_target=self.symlinks.get(name), is_copied=is_copied
                )
        elif stat.S_ISDIR(status.st_mode):
            if not git.is_repository(Path(path)):
                self.scan_directory(name, repository)
            elif worktree or not self._output_filter.find_output_directory(name):
                self.scan_repository(name)
                if worktree:
                    worktree.add_submodule(child)

    def _scan_symlink(self, name: str, target: Path) -> bool:
        """Record the symlink `name`, and return whether the snapshot includes it.

        A symlink that points outside the checkout is dereferenced, so that no build writes to its
        target.
        """
        path = self._root / name
        if target in self._output_filter.directories:  # As when dist is a symlink to a larger disk.
            return False
        if target.is_relative_to(self._root):
            raw_target = os.readlink(path)
            is_inside_root = not os.path.normpath(Path(name).parent / raw_target).startswith(
                ("..", "/")
            )
            self.symlinks[name] = (
                raw_target if is_inside_root else os.path.relpath(target, path.parent)
            )
        elif target.is_file():
            self.files[name] = _compute_fingerprint(str(path))
        elif (
            target.is_dir()
            and target not in self._symlink_stack
            and not self._root.is_relative_to(target)
        ):
            self._symlink_stack.append(target)
            self.scan_directory(name, None)
            self._symlink_stack.pop()
        else:
            return False
        return True


def create_snapshot(sources: Sources, target: Path) -> None:
    """Copy the files of `sources` to `target`, so that all variants build identical sources."""
    remove_tree(target)
    parents = {os.path.dirname(name) for name in (*sources.files, *sources.symlinks)}
    for parent in {*parents, *sources.directories}:
        (target / parent).mkdir(parents=True, exist_ok=True)
    for name, fingerprint in sources.files.items():
        destination = os.path.join(target, name)
        shutil.copy2(os.path.join(sources.root, name), destination)
        os.chmod(destination, 0o755 if fingerprint.endswith("x") else 0o644)
        if _compute_fingerprint(destination) != fingerprint:
            raise ManybuildError(f"{name} changed while it was being copied", "Rerun the build.")
    for name, link_target in sources.symlinks.items():
        (target / name).symlink_to(link_target)
    for repository in sources.repositories:
        git.copy_history(sources.root / repository, target / repository)
    for repository, changes in sources.changes.items():
        update_copied_index(target / repository, changes)
