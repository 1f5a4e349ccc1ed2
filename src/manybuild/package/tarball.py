"""Write reproducible tar files, whose bytes depend only on member names and content."""

import os
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from manybuild.package import relocate
from manybuild.package.deflate import ParallelGzipWriter


def write_tar(
    stream: IO[bytes] | ParallelGzipWriter, members: Iterable[tuple[str, Path]], epoch: int
) -> None:
    with tarfile.open(fileobj=stream, mode="w|", format=tarfile.PAX_FORMAT) as tar:
        for name, path in members:
            member = tarfile.TarInfo(name)
            member.mtime = epoch
            if path.is_symlink():
                member.type, member.mode = tarfile.SYMTYPE, 0o777
                member.linkname = os.readlink(path)
                tar.addfile(member)
                continue
            status = path.stat()
            member.size, member.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                tar.addfile(member, file)


def write_tar_gz(target: Path, root: Path, top_directory: str, epoch: int, core_count: int) -> Path:
    """Write the files of `root` to `target`, under a directory named `top_directory`."""
    members = (
        (f"{top_directory}/{path.relative_to(root)}", path) for path in relocate.list_files(root)
    )
    with target.open("wb") as file, ParallelGzipWriter(file, core_count) as stream:
        write_tar(stream, members, epoch)
    return target
