"""Make the files of a prefix writable without affecting the caches that they are hard-linked to."""

import os
import shutil
from pathlib import Path

from manybuild.cache.inventory import COMPLETE_MARKER, LARGE_FILE_BYTES


def break_hard_links(directory: Path, *, include_large_files: bool = True) -> None:
    """Replace each file below `directory` that has other hard links with a copy."""
    for parent, _, names in os.walk(directory):
        for path in (os.path.join(parent, name) for name in names):
            status = os.lstat(path)
            if status.st_nlink > 1 and (include_large_files or status.st_size < LARGE_FILE_BYTES):
                os.replace(shutil.copy2(path, f"{path}.copy", follow_symlinks=False), path)


def copy_environment(source: Path, target: Path) -> None:
    """Copy the venv `source` to `target`, hard-linking large files and bytecode if possible."""
    _copy_tree(str(source), str(target))
    (target / COMPLETE_MARKER).unlink(missing_ok=True)
    for script in (target / "bin").iterdir():
        if script.is_file(follow_symlinks=False) and script.stat().st_size < LARGE_FILE_BYTES:
            content = script.read_bytes()
            if b"\0" not in content:
                script.write_bytes(content.replace(bytes(source), bytes(target)))


def _copy_tree(source: str, target: str) -> None:
    os.makedirs(target, exist_ok=True)
    for entry in list(os.scandir(source)):
        path = f"{target}/{entry.name}"
        if entry.is_symlink():
            os.symlink(os.readlink(entry), path)
        elif entry.is_dir():
            _copy_tree(entry.path, path)
        elif source.endswith("/__pycache__"):
            # Python replaces bytecode by renaming a temporary file, which has another suffix.
            if entry.name.endswith(".pyc"):
                _link_or_copy(entry.path, path)
        elif entry.stat().st_size >= LARGE_FILE_BYTES:
            _link_or_copy(entry.path, path)
        else:
            _copy_file(entry, path)


def _copy_file(entry: os.DirEntry[str], target: str) -> None:
    """Copy a small file like `shutil.copy2`, with a third of the system calls."""
    status = entry.stat()
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT, status.st_mode)
    with open(descriptor, "wb") as writer, open(entry, "rb", buffering=0) as reader:
        writer.write(reader.read())
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))  # Bytecode records the mtime.


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # `source` is on another file system, or is owned by another user.
        shutil.copy2(source, target)
