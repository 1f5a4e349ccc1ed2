"""Export the files that planning reads from a commit, without modifying the checkout."""

import io
import os
import re
from collections.abc import Collection
from pathlib import Path

from manybuild.errors import UsageError
from manybuild.project import git
from manybuild.util import process

_MAX_FILE_BYTES = 16 << 20
_TREE_ENTRY = re.compile(rb"(\d+) blob (\w+) +(\d+)\t([^\0]+)")


def export_revision(
    root: Path, revision: str, directories: Collection[Path], output_directory: Path
) -> None:
    """Write the files directly in `directories`, and each CMakeLists.txt, to `output_directory`.

    Paths relative to `root` are preserved. A full checkout of `revision` would be slow in a large
    project, and would trigger Git LFS downloads.
    """

    def run_git(*arguments: str, input: bytes = b"") -> bytes:
        result = process.run_captured(
            ["git", *arguments], cwd=root, env=git.get_git_env(), input=input
        )
        if result.returncode:
            raise UsageError(
                f"git cannot resolve {revision} to a commit",
                "In a shallow clone, fetch the revision first: git fetch --depth=1 origin BRANCH.",
            )
        return result.stdout

    commit = run_git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").strip()
    listing = run_git("ls-tree", "-r", "-l", "-z", "--full-tree", commit.decode())
    relative_directories = {directory.relative_to(root) for directory in directories}
    object_names = {
        path: commit + b":" + name if mode == b"120000" else blob
        for mode, blob, size, name in _TREE_ENTRY.findall(listing)
        if (path := Path(os.fsdecode(name))).parent in relative_directories
        or path.name == "CMakeLists.txt"
        if int(size) <= _MAX_FILE_BYTES and ".." not in path.parts and b"\n" not in name
    }
    batch_input = b"".join(name + b"\n" for name in object_names.values())
    batch_output = io.BytesIO(
        run_git("cat-file", "--batch", "--follow-symlinks", input=batch_input)
    )
    for path in object_names:
        header = batch_output.readline().split()
        content = batch_output.read(int(header[-1]) + 1)[:-1] if header[-1].isdigit() else b""
        # Any other entry is a symlink to a directory, or to a path outside the repository.
        if header[1] == b"blob":
            (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / path).write_bytes(content)
