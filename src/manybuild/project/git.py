"""Read a git checkout without modifying it, and copy its history to a snapshot."""

import os
import shutil
from pathlib import Path

from msgspec import Struct

from manybuild.errors import ManybuildError
from manybuild.util import process
from manybuild.util.files import hash_value

# The settings that determine whether a file is modified. Remotes, credential helpers, extra headers
# and hooks are not copied.
_COPIED_CONFIG_PATTERN = (
    r"^(core\.(autocrlf|eol|filemode|symlinks|ignorecase|abbrev|sparsecheckout)"
    r"|extensions\.objectformat|filter\.lfs\.(clean|process))$"
)
# git sets these in hooks. If inherited, they would select the wrong repository for every command.
_REPOSITORY_ENV_VARS = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_PREFIX",
)
# Status letters of `git ls-files -t`.
UNTRACKED, SKIP_WORKTREE = "?", "S"


class GitHead(Struct, frozen=True, kw_only=True):
    """The state of HEAD from which a version can be computed."""

    commit: str
    time: int
    tags: str  # A hash of the tags in the commit's history.
    dirty: bool  # Whether a tracked file is modified. `Sources.modified_files` has all changes.


def get_git_env() -> dict[str, str]:
    inherited_env = {
        name: value for name, value in os.environ.items() if name not in _REPOSITORY_ENV_VARS
    }
    return inherited_env | {"GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}


def _run_git(directory: Path, *arguments: str) -> str:
    return process.check_output(["git", *arguments], cwd=directory, env=get_git_env())


def query_git(directory: Path, *arguments: str) -> str:
    """Run git with `arguments` in `directory`, and return its stdout, or "" if it fails."""
    result = process.run_captured(["git", *arguments], cwd=directory, env=get_git_env())
    return "" if result.returncode else os.fsdecode(result.stdout).strip()


def is_repository(directory: Path) -> bool:
    """Return whether `directory` has a valid `.git`.

    An sdist or a copied directory may contain a submodule's `.git` file without its target.
    """
    git_directory = directory / ".git"
    if git_directory.is_file():
        git_directory = directory / os.fsdecode(
            git_directory.read_bytes().removeprefix(b"gitdir:").strip()
        )
    return os.path.lexists(git_directory / "HEAD")


def find_checkout_root(directory: Path) -> Path | None:
    """Return the root of the git checkout that `directory` belongs to, or None.

    An ignored directory does not belong to the checkout that contains it.
    """
    root = next((p for p in (directory, *directory.parents) if (p / ".git").exists()), None)
    if root is None or ((root / "PKG-INFO").exists() and not is_repository(root)):
        return None
    if root != directory:
        return root if shutil.which("git") and query_git(directory, "ls-files") else None
    if not shutil.which("git"):
        raise ManybuildError(
            f"{directory} is a git checkout, and git is not on PATH", "Install git."
        )
    return root


def list_files(root: Path) -> dict[str, str]:
    """Map each tracked or unignored path in `root` to its git status. A submodule is one path."""
    output = _run_git(root, "ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard")
    return {record[2:].rstrip("/"): record[0] for record in output.split("\0") if record}


def read_head_tree(root: Path) -> dict[str, str]:
    """Map each path in HEAD to "MODE OBJECT_ID". The result is empty before the first commit."""
    if not query_git(root, "rev-parse", "--verify", "--quiet", "HEAD"):
        return {}
    records = _run_git(root, "ls-tree", "-r", "-z", "--full-tree", "HEAD").split("\0")[:-1]
    return {
        name: entry[:7] + entry.rpartition(" ")[2]
        for entry, _, name in (record.partition("\t") for record in records)
    }


def list_head_tags(root: Path) -> list[str]:
    return query_git(root, "tag", "--no-column", "--points-at", "HEAD").splitlines()


def read_head(root: Path, *, dirty: bool) -> GitHead | None:
    commit, _, time = query_git(
        root, "log", "-1", "--no-show-signature", "--format=%H %ct"
    ).partition(" ")
    if not commit:
        return None
    return GitHead(
        commit=commit,
        time=int(time),
        tags=hash_value(os.fsencode(_run_git(root, "for-each-ref", "--merged=HEAD", "refs/tags"))),
        dirty=dirty,
    )


def copy_history(root: Path, target: Path) -> None:
    """Create a git repository in `target` with the refs and index of `root`.

    Objects are shared through git's alternates mechanism.
    """
    paths = ("objects", "index", "shallow", "info/exclude")
    rev_parse_args = [part for path in paths for part in ("--git-path", path)]
    objects_directory, *files = (
        root / line for line in _run_git(root, "rev-parse", *rev_parse_args).splitlines()
    )
    repository = target / ".git"
    for directory in ("objects/info", "refs", "info"):
        (repository / directory).mkdir(parents=True)
    (repository / "objects/info/alternates").write_bytes(
        os.fsencode(objects_directory.resolve()) + b"\n"
    )
    for name, file in zip(paths[1:], files, strict=True):
        if file.exists():
            shutil.copy2(file, repository / name)
    for shared_index in files[0].parent.glob("sharedindex.*"):
        shutil.copy2(shared_index, repository)

    refs = _run_git(
        root, "for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/tags"
    )
    (repository / "packed-refs").write_bytes(os.fsencode(refs))
    branch = query_git(root, "symbolic-ref", "--quiet", "HEAD")
    head_content = f"ref: {branch}" if branch else _run_git(root, "rev-parse", "HEAD").strip()
    (repository / "HEAD").write_bytes(os.fsencode(head_content + "\n"))

    # Copied files preserve their size and mtime, so the stat data in the copied index stays valid.
    settings = ["core.repositoryformatversion 1", "core.checkstat minimal", "core.trustctime false"]
    settings += [
        "gc.auto 0",
        *query_git(root, "config", "--get-regexp", _COPIED_CONFIG_PATTERN).splitlines(),
    ]
    with (repository / "config").open("w") as config:
        for setting in settings:
            key, _, value = setting.partition(" ")
            section, _, name = key.rpartition(".")
            config.write(f"[{section}]\n\t{name} = {value or 'true'}\n")
