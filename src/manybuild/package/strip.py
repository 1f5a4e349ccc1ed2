"""Strip debug symbols, or split them into separate files."""

import shutil
from pathlib import Path

from manybuild.binary import binary_info, elf
from manybuild.binary.bounded_reader import BoundedReader, CorruptFileError
from manybuild.package import appended_data, relocate
from manybuild.util import process
from manybuild.util.files import hash_file
from manybuild.workspace.workspace import Workspace

# Sections with GCC's or LLVM's intermediate representation.
_LTO_SECTION_PREFIXES = (".gnu.lto_", ".gnu.offload_lto_", ".gnu_object_only", ".llvm.lto")


def strip_binaries(root: Path, workspace: Workspace) -> Path | None:
    """Strip the binaries in `root`. Return the directory of split symbols, if there is one."""
    mode, debug_directory = workspace.recipe.package.debug_symbols, workspace.directory / "debug"
    if mode == "keep":
        return None
    search_path = workspace.get_build_env()["PATH"]
    strip_executable, objcopy = (
        shutil.which(name, path=search_path) for name in ("strip", "objcopy")
    )
    assert strip_executable
    assert objcopy
    vendored_digests = {
        fingerprint.removesuffix("x") for fingerprint in workspace.sources.files.values()
    }
    for file in relocate.list_files(root):
        if file.is_symlink():
            continue
        is_linker_input = file.suffix == ".a" or _is_object_file(file)
        if (
            not (is_linker_input or elf.read_dynamic_section(file))
            or hash_file(file) in vendored_digests
        ):
            continue
        file.chmod(file.stat().st_mode | 0o200)
        debug_file = debug_directory / f"{file.relative_to(root)}.debug"
        should_split = mode == "split" and not is_linker_input
        if should_split:
            debug_file.parent.mkdir(parents=True, exist_ok=True)
            should_split = not process.run_captured(
                [objcopy, "--only-keep-debug", file, debug_file], env={}
            ).returncode
        if reason := get_strip_skip_reason(file, is_linker_input=is_linker_input):
            workspace.log.write_line(f"manybuild: not stripping {file.relative_to(root)}: {reason}")
            continue
        # strip fails without modifying GPU code objects and files for other architectures.
        option = "--strip-debug" if is_linker_input else "--strip-unneeded"
        process.run_captured(
            [strip_executable, option, "--enable-deterministic-archives", file], env={}
        )
        if should_split:
            process.check_output([objcopy, f"--add-gnu-debuglink={debug_file}", file], env={})
    return debug_directory if debug_directory.exists() else None


def get_strip_skip_reason(path: Path, *, is_linker_input: bool) -> str | None:
    """Return the reason why strip would corrupt `path`, or None if stripping is safe."""
    if appended_data.get_appended_data_offset(path) is not None:
        return "data is appended to its ELF image"
    if is_linker_input and not _has_only_machine_code(path):
        return "it contains LTO code, or a member that is not an ELF object"
    return None


def _is_object_file(path: Path) -> bool:
    return elf.read_property(path, lambda file: file.type) == elf.ET_REL


def _has_only_machine_code(path: Path) -> bool:
    """Return whether all objects in `path` are ELF files without LTO sections.

    strip drops LTO symbols from an archive's index, and the debug sections that LTO requires.
    """
    with path.open("rb") as file:
        try:
            return all(
                member.read_up_to(0, len(elf.MAGIC)) == elf.MAGIC
                and not any(
                    name.startswith(_LTO_SECTION_PREFIXES)
                    for name in elf.ElfFile(member).section_names
                )
                for member in binary_info.list_objects(BoundedReader(file))
            )
        except CorruptFileError:
            return False
