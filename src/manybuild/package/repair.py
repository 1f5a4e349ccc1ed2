"""Run auditwheel to bundle non-manylinux libraries, check the policy and set the platform tag."""

import os
import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
lazy from importlib import metadata

from msgspec import Struct

from manybuild.binary import elf, manylinux
from manybuild.binary.bounded_reader import BoundedReader
from manybuild.package import (
    appended_data,
    dependencies,
    isa_level,
    libstdcxx_compat,
    policy,
    rpath,
    soname_aliases,
)
from manybuild.package.provenance import BundledFile
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.plan.recipe import Recipe
from manybuild.workspace.workspace import Workspace

_AUDITWHEEL_CODE = "from auditwheel.main import main; raise SystemExit(main())"
_PATCHABLE_AUDITWHEEL_MAJOR = "6"
_IMPORT_PATH_ENV_VARS = ("HOME", "PYTHONPATH", "PYTHONUSERBASE")
# auditwheel replaces the executables of .data/scripts with launchers, whatever they depend on.
_RENAMED_SCRIPTS = "scripts-manybuild"
_ANCHOR_LIBRARY = "manybuild-requested-libraries.so"


class RepairResult(Struct, frozen=True):
    wheel: UnpackedWheel
    bundled_files: list[BundledFile]


def _can_skip_auditwheel(root: Path, recipe: Recipe, excluded_globs: list[str]) -> bool:
    """Return whether auditwheel would only write the tag, at the cost of repacking the wheel."""
    manylinux_policy = manylinux.find_policy(recipe.toolchain.glibc)
    binaries = rpath.find_binaries(root)
    if not manylinux_policy or manylinux_policy.aliases or not binaries:
        return False
    allowed_libraries = {
        *manylinux_policy.lib_whitelist,
        *(path.name for path in binaries),
    } - manylinux_policy.blacklist.keys()
    for path, dynamic in binaries.items():
        with path.open("rb") as file:
            binary = elf.ElfFile(BoundedReader(file))
            versions = [
                version
                for library_versions in binary.read_required_versions().values()
                for version in library_versions
            ]
            if (
                binary.arch != recipe.arch
                or manylinux_policy.find_missing_versions(recipe.arch, versions)
                or isa_level.read_level(binary) > isa_level.BASELINE_LEVEL
            ):
                return False
        for name in set(dynamic.needed) - allowed_libraries:
            if not any(fnmatchcase(name, glob) for glob in ("ld-linux*", *excluded_globs)):
                return False
    return True


def repair_wheel(
    wheel: UnpackedWheel,
    workspace: Workspace,
    build_rpaths: Iterable[str],
    *,
    excluded_globs: Iterable[str] = (),
    suffix: str = ".libs",
) -> RepairResult:
    """Bundle the libraries that `wheel` depends on into a directory named after it, plus `suffix`.

    The result contains the symlinks of `wheel`, and one for each match of `package.bundle`.
    """
    recipe, toolchain = workspace.recipe, workspace.toolchain
    native_tag = recipe.platform.native_tag
    if recipe.uses_toolchain_file:
        wheel.set_platform(native_tag)
        return RepairResult(wheel, [])
    policy_tag = recipe.platform.portable_tag or "auto"
    excluded_globs = [
        *policy.list_excluded_globs(recipe),
        *excluded_globs,
        *(workspace.torch.list_libraries() if workspace.torch else ()),
    ]
    link_directories = list(map(Path, dict.fromkeys(build_rpaths)))
    requested_libraries = dependencies.find_requested_libraries(
        wheel.directory, link_directories, excluded_globs, workspace
    )
    if requested_libraries:
        _create_anchor_library(wheel.directory / _ANCHOR_LIBRARY, requested_libraries, workspace)
    if wheel.platform_tag == native_tag and _can_skip_auditwheel(
        wheel.directory, recipe, excluded_globs
    ):
        wheel.set_platform(policy_tag if recipe.is_portable else native_tag)
        return RepairResult(wheel, [])

    directory = wheel.directory.with_suffix(".audit")
    directory.mkdir()
    search_directories = [*link_directories, *toolchain.list_library_directories()]
    libraries = dependencies.find_needed_libraries(
        wheel.directory,
        [*search_directories, *dependencies.list_system_directories(toolchain)],
        excluded_globs,
        recipe.arch,
    )
    sources = {path.name: path for path in libraries.values()}
    sources |= libstdcxx_compat.patch_libstdcxx_requirements(
        libraries, workspace, compat_directory := directory / "lowered"
    )
    options = [f"--plat={policy_tag}", f"--lib-sdir={suffix}"]
    options += [f"--exclude={glob}" for glob in excluded_globs]
    if _fits_target_level([*rpath.find_binaries(wheel.directory), *libraries.values()], workspace):
        options.append("--disable-isa-ext-check")
    repaired_wheel = _run_auditwheel(
        wheel, options, [compat_directory, *search_directories], directory, workspace
    )
    if not recipe.is_portable:
        repaired_wheel.set_platform(native_tag)

    root = repaired_wheel.directory
    paths = (path.relative_to(root) for path in repaired_wheel.list_files())
    bundled_files = [
        # auditwheel inserts a hash before the first dot of a library's name.
        BundledFile(path, sources.get(re.sub(r"-[0-9a-f]{8}\.", ".", path.name, count=1)))
        for path in paths
        if ".so" in path.name and not (wheel.directory / path).exists()
    ]
    for path, target in soname_aliases.list_symlinks(wheel.directory).items():
        soname_aliases.create_symlink(root / path, root / target)
    if requested_libraries:
        (root / _ANCHOR_LIBRARY).unlink()
        _expose_requested_libraries(root, requested_libraries, bundled_files, workspace)
    return RepairResult(repaired_wheel, bundled_files)


def _fits_target_level(binaries: list[Path], workspace: Workspace) -> bool:
    """Return whether `binaries` require an x86-64 level above baseline that `build.cpu` allows."""
    levels = [elf.read_property(path, isa_level.read_level) or 0 for path in binaries]
    return (
        isa_level.BASELINE_LEVEL < max(levels, default=0) <= isa_level.get_target_level(workspace)
    )


def restore_appended_data(
    root: Path, data_by_path: dict[Path, bytes], bundled_files: list[BundledFile]
) -> None:
    """Restore the appended data of the project's binaries and of `bundled_files`."""
    sources = {library.file: library.source for library in bundled_files if library.source}
    bundled_data = {
        path: appended_data.read_appended_data(source) for path, source in sources.items()
    }
    appended_data.restore_data(root, bundled_data | data_by_path)


def get_auditwheel_command(arch: str) -> list[str]:
    """Return the command that runs auditwheel for a wheel of the architecture `arch`.

    auditwheel 6 accepts only the `--plat` tags of the architecture that `platform.machine` reports,
    so a cross build overrides that function. A native build or an unknown version runs unpatched.
    """
    code = _AUDITWHEEL_CODE
    is_cross = arch != os.uname().machine
    if is_cross and metadata.version("auditwheel").split(".")[0] == _PATCHABLE_AUDITWHEEL_MAJOR:
        code = f"import platform; platform.machine = lambda: {arch!r}; {code}"
    return [sys.executable, "-P", "-c", code]


def _run_auditwheel(
    wheel: UnpackedWheel,
    options: list[str],
    search_directories: list[Path],
    directory: Path,
    workspace: Workspace,
) -> UnpackedWheel:
    toolchain = workspace.toolchain
    _rename_if_exists(wheel.data_directory / "scripts", _RENAMED_SCRIPTS)
    uncompressed_wheel = wheel.write_wheel(directory, workspace.source_date_epoch, core_count=0)
    _rename_if_exists(wheel.data_directory / _RENAMED_SCRIPTS, "scripts")
    command = get_auditwheel_command(workspace.recipe.arch)
    command += ["repair", str(uncompressed_wheel), *options]
    command += [f"--wheel-dir={directory}/out", "--only-plat", "-z0"]
    if toolchain.sysroot:
        command.append("--ldpaths=")  # Exclude the host's libraries.
    env = {
        **{name: os.environ[name] for name in _IMPORT_PATH_ENV_VARS if name in os.environ},
        "AUDITWHEEL_LD_LIBRARY_PATH": os.pathsep.join(map(str, search_directories)),
        "PATH": f"{toolchain.tools_prefix}/bin",
        "TMPDIR": f"{workspace.directory}/tmp",
    }
    workspace.run_command(command, "auditwheel", env)
    repaired_wheel = UnpackedWheel(next(directory.glob("out/*.whl")), directory / "unpacked")
    _rename_if_exists(repaired_wheel.data_directory / _RENAMED_SCRIPTS, "scripts")
    return repaired_wheel


def _rename_if_exists(path: Path, name: str) -> None:
    if path.exists():
        path.rename(path.with_name(name))


def _create_anchor_library(path: Path, libraries: Iterable[str], workspace: Workspace) -> None:
    """Write to `path` an empty library with `libraries` in DT_NEEDED, which auditwheel follows."""
    toolchain = workspace.toolchain
    assert toolchain.compiler
    link_command = [*toolchain.compiler.cc, "-shared", "-xc", os.devnull, "-o", str(path)]
    workspace.run_command(link_command, "linking an empty library for package.bundle")
    options = (option for name in libraries for option in ("--add-needed", name))
    workspace.run_command([toolchain.tools_prefix / "bin/patchelf", *options, path], "patchelf")


def _expose_requested_libraries(
    root: Path,
    requested_libraries: dict[str, Path],
    bundled_files: list[BundledFile],
    workspace: Workspace,
) -> None:
    """Make `dlopen(name)` find the renamed copy of each of `requested_libraries`."""
    copies = {library.source: root / library.file for library in bundled_files}
    targets = {
        name: copies[source] for name, source in requested_libraries.items() if source in copies
    }
    for name, target in targets.items():
        soname_aliases.create_symlink(target.with_name(name), target)
    binaries = rpath.find_binaries(root).items()
    callers = {path: dynamic for path, dynamic in binaries if dependencies.calls_dlopen(path)}
    directories = {target.parent for target in targets.values()}
    rpath.make_rpaths_relative(root, callers, workspace.toolchain, lambda *_: directories)
