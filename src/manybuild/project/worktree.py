"""Compare the scanned files of one git repository with its HEAD commit, by content.

`git status` is insufficient. It relies on the index, whose flags, cached stat data and staged
changes can cause false negatives and false positives, and it reports a file as unmodified if a
clean filter maps it to the committed blob.
"""

import hashlib
import os
import re
import stat
from pathlib import Path
lazy import tempfile

from msgspec import Struct, field

from manybuild.project import git
from manybuild.util import process
from manybuild.util.files import hash_file

_FILE_MODE, _EXECUTABLE_MODE = "100644", "100755"
_SYMLINK_MODE, _SUBMODULE_MODE = "120000", "160000"
_SHA256_ID_LENGTH = 64
_READ_CHUNK_BYTES = 1 << 18
_MAX_LFS_POINTER_BYTES = 1024
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:(\w{64})\nsize \d+\n")
# A private index must not write to the repository, run its hooks or follow its sparse patterns.
_PRIVATE_INDEX_SETTINGS = (
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.fsmonitor=",
    "core.hooksPath=/dev/null",
)


class WorkTreeChanges(Struct, frozen=True, kw_only=True):
    """The differences between a repository's scanned files and its HEAD commit."""

    modified_paths: list[str] = field(name="modified")  # Added, changed and missing paths.
    has_tracked_changes: bool  # Whether `git describe --dirty` should append its suffix.
    reset_entries: dict[str, str]  # "MODE OBJECT_ID" in HEAD of changed and deleted paths.
    # Unmodified paths that a snapshot omits or stores in another form.
    substituted_paths: list[str] = field(name="substituted")


class WorkTree:
    """Collects the paths of one repository during a scan. All names are relative to `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._head_entries = git.read_head_tree(root)
        self.statuses = git.list_files(root)
        # "MODE OBJECT_ID", without an ID for a new path.
        self._scanned_entries: dict[str, str] = {}
        # SHA-256 of each file whose content differs from the committed blob.
        self._mismatch_hashes: dict[str, str] = {}
        self._substituted_paths: set[str] = set()
        self._excluded_paths: set[str] = set()

    def is_tracked(self, name: str) -> bool:
        return name in self._head_entries or self.statuses.get(name, git.UNTRACKED) != git.UNTRACKED

    def list_tracked_paths(self) -> list[str]:
        return [name for name in self._head_entries | self.statuses if self.is_tracked(name)]

    def exclude_path(self, name: str) -> None:
        """Record that `name` is not a source, so that it is never reported as modified."""
        self._excluded_paths.add(name)

    def add_file(self, name: str, path: str, status: os.stat_result) -> str:
        """Record the regular file `name`, with its git blob hash, and return its SHA-256."""
        if name not in self._head_entries:
            self._scanned_entries[name] = ""
            return hash_file(path)
        content_hash, blob_hash = hashlib.sha256(), self._create_blob_hash(name, status.st_size)
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(_READ_CHUNK_BYTES):
                content_hash.update(chunk)
                blob_hash.update(chunk)
        mode = _EXECUTABLE_MODE if status.st_mode & stat.S_IXUSR else _FILE_MODE
        self._scanned_entries[name] = entry = f"{mode} {blob_hash.hexdigest()}"
        if entry != self._head_entries[name] and self._head_entries[name].startswith(mode):
            self._mismatch_hashes[name] = content_hash.hexdigest()
        return content_hash.hexdigest()

    def add_symlink(self, name: str, *, copied_target: str | None, is_copied: bool) -> None:
        """Record the symlink `name`. `copied_target` is its target in the snapshot, or None."""
        if name not in self._head_entries:
            if is_copied:
                self._scanned_entries[name] = ""
            return
        target = os.readlink(self._root / name)
        blob_hash = self._create_blob_hash(name, len(os.fsencode(target)))
        blob_hash.update(os.fsencode(target))
        self._scanned_entries[name] = f"{_SYMLINK_MODE} {blob_hash.hexdigest()}"
        if copied_target != target:
            self._substituted_paths.add(name)

    def add_submodule(self, name: str) -> None:
        commit = git.query_git(self._root / name, "rev-parse", "--verify", "--quiet", "HEAD")
        self._scanned_entries[name] = f"{_SUBMODULE_MODE} {commit}"

    def get_changes(self) -> WorkTreeChanges:
        head_entries, scanned_entries = self._head_entries, self._scanned_entries
        converted_paths = self._find_converted_files()
        missing_paths = head_entries.keys() - scanned_entries.keys()
        # A submodule that is not checked out is not a modification. The preflight checks report it.
        omitted_paths = {
            name
            for name in missing_paths
            if name in self._excluded_paths or head_entries[name].startswith(_SUBMODULE_MODE)
        }
        changed_paths = {
            name for name, entry in scanned_entries.items() if head_entries.get(name) != entry
        }
        modified_paths = (changed_paths - converted_paths) | (missing_paths - omitted_paths)
        # A sparse checkout differs from the commit, and still has the version of its tag.
        sparse_paths = {
            name for name in missing_paths if self.statuses.get(name) == git.SKIP_WORKTREE
        }
        tracked_paths = {name for name in modified_paths - sparse_paths if self.is_tracked(name)}
        return WorkTreeChanges(
            modified_paths=sorted(modified_paths),
            has_tracked_changes=bool(tracked_paths),
            reset_entries={
                name: head_entries[name] for name in tracked_paths if name in head_entries
            },
            substituted_paths=sorted(
                (self._substituted_paths | converted_paths | omitted_paths) - modified_paths
            ),
        )

    def _create_blob_hash(self, name: str, size: int) -> hashlib._Hash:
        object_id = self._head_entries[name].partition(" ")[2]
        algorithm = hashlib.sha256 if len(object_id) == _SHA256_ID_LENGTH else hashlib.sha1
        return algorithm(b"blob %d\0" % size, usedforsecurity=False)

    def _find_converted_files(self) -> set[str]:
        """Return the files that differ from their blob only as `git checkout` would write them.

        That covers line endings, encodings and smudge filters. A Git LFS file is compared with
        the hash in its pointer, so that nothing is downloaded.
        """
        if not self._mismatch_hashes:
            return set()
        entries = {
            name: entry
            for name, entry in self._head_entries.items()
            if name in self._mismatch_hashes or name.endswith(".gitattributes")
        }
        with tempfile.TemporaryDirectory(prefix="manybuild-") as directory:
            env = {"GIT_INDEX_FILE": f"{directory}/index", "GIT_LFS_SKIP_SMUDGE": "1"}
            # A file that git fails to write has no hash, and is reported as modified.
            _write_index_entries(self._root, entries, env, check=False)
            checkout_args = ["checkout-index", f"--prefix={directory}/files/", "-z", "--stdin"]
            _run_index_command(
                self._root, checkout_args, list(self._mismatch_hashes), env, check=False
            )
            return {
                name
                for name, sha256 in self._mismatch_hashes.items()
                if _get_content_sha256(Path(directory, "files", name)) == sha256
            }


def update_copied_index(snapshot_directory: Path, changes: WorkTreeChanges) -> None:
    """Update the index in `snapshot_directory` so that git reports exactly `changes`.

    Tools such as setuptools-scm run git in the snapshot to determine whether the version requires a
    dirty suffix.
    """
    diff_args = ["diff-index", "--cached", "--raw", "-z", "--ignore-submodules=none", "HEAD", "--"]
    staged_entries = re.findall(
        r":(\d+) \d+ (\w+) \w+ \w+\0([^\0]+)\0", git.query_git(snapshot_directory, *diff_args)
    )
    modified_paths = set(changes.modified_paths)
    reverted_entries = {
        name: f"{mode} {blob}" for mode, blob, name in staged_entries if name not in modified_paths
    }
    # A rewritten entry has no flags and no cached stat data, so git compares its content.
    if entries := reverted_entries | changes.reset_entries:
        _write_index_entries(snapshot_directory, entries, {}, check=True)
    if changes.substituted_paths:
        arguments = ["update-index", "--assume-unchanged", "-z", "--stdin"]
        _run_index_command(snapshot_directory, arguments, changes.substituted_paths, {}, check=True)
    if reverted_entries:
        git.query_git(snapshot_directory, "update-index", "-q", "--refresh")


def _get_content_sha256(path: Path) -> str | None:
    """Return the SHA-256 of `path`, or the one stored in `path` if it is a Git LFS pointer."""
    if not path.is_file():
        return None
    if path.stat().st_size <= _MAX_LFS_POINTER_BYTES and (
        pointer := _LFS_POINTER.fullmatch(path.read_bytes())
    ):
        return pointer[1].decode()
    return hash_file(path)


def _write_index_entries(
    root: Path, entries: dict[str, str], env: dict[str, str], *, check: bool
) -> None:
    records = [f"{entry}\t{name}" for name, entry in entries.items()]
    _run_index_command(root, ["update-index", "-z", "--index-info"], records, env, check=check)


def _run_index_command(
    root: Path, arguments: list[str], records: list[str], env: dict[str, str], *, check: bool
) -> None:
    """Run git with NUL-terminated `records` as its input, and `env` added to its environment."""
    options = [option for setting in _PRIVATE_INDEX_SETTINGS for option in ("-c", setting)]
    result = process.run_captured(
        ["git", *options, *arguments],
        cwd=root,
        env=git.get_git_env() | env,
        input=os.fsencode("".join(f"{record}\0" for record in records)),
    )
    if check and result.returncode:
        raise process.CommandError(
            f"git {arguments[0]} exited with status {result.returncode} in {root}",
            result.stderr.decode(errors="replace").strip(),
        )
