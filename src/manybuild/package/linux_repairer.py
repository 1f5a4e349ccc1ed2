"""The `BinaryRepairer` for Linux: rewrites RPATHs, and bundles libraries with auditwheel."""

import shutil
from pathlib import Path

from manybuild.binary import elf
from manybuild.package import (
    appended_data,
    dependencies,
    nvidia_wheels,
    relocate,
    rpath,
    soname_aliases,
    wheel_data,
)
from manybuild.package.provenance import BundledFile
from manybuild.package.repair import repair_wheel, restore_appended_data
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.workspace.workspace import Workspace


class LinuxRepairer:
    def repair_wheel(
        self, wheel: UnpackedWheel, workspace: Workspace
    ) -> tuple[UnpackedWheel, list[BundledFile]]:
        recipe = workspace.recipe
        wheel_data.relocate_data_binaries(wheel)
        binaries = rpath.find_binaries(wheel.directory)
        torch_libraries = workspace.torch.list_libraries() if workspace.torch else {}

        def list_torch_directories(path: Path, dynamic: elf.DynamicSection) -> list[Path]:
            return [
                wheel.get_site_packages_directory(path) / torch_libraries[n]
                for n in dynamic.needed
                if n in torch_libraries
            ]

        payloads = appended_data.collect_appended_data(wheel.directory, binaries)
        rpaths = {path.relative_to(wheel.directory): d.rpaths for path, d in binaries.items()}
        build_rpaths = rpath.make_rpaths_relative(
            wheel.directory, binaries, workspace.toolchain, list_torch_directories
        )
        nvidia_globs = nvidia_wheels.list_unbundled_globs(recipe)
        repair_result = repair_wheel(wheel, workspace, build_rpaths, excluded_globs=nvidia_globs)
        # Also adds the NVIDIA dependencies of bundled libraries.
        nvidia_wheels.add_nvidia_dependencies(repair_result.wheel, workspace, build_rpaths)
        wheel, toolchain = repair_result.wheel, workspace.toolchain
        bundled_files = wheel_data.translate_rpaths(
            wheel, rpaths, repair_result.bundled_files, toolchain
        )
        restore_appended_data(wheel.directory, payloads, bundled_files)
        copied_files = dependencies.find_copied_libraries(wheel.directory, toolchain)
        if not recipe.uses_toolchain_file:  # Forwarders depend on glibc's dynamic loader.
            soname_aliases.replace_symlinks(wheel.directory)
        return wheel, [*bundled_files, *copied_files]

    def repair_prefix(self, prefix: Path, workspace: Workspace) -> tuple[str, list[BundledFile]]:
        """Repair the binaries of `prefix` as a wheel named `lib`, to bundle libraries into lib/."""
        recipe, binaries = workspace.recipe, rpath.find_binaries(prefix)
        binaries = {path: dynamic for path, dynamic in binaries.items() if dynamic.needed}
        if not binaries:
            return recipe.platform.native_tag, []
        payloads = appended_data.collect_appended_data(prefix, binaries)
        link_directories = rpath.make_rpaths_relative(prefix, binaries, workspace.toolchain)
        wheel_directory = prefix.with_name("binaries")
        for path in binaries:
            (wheel_directory / path.relative_to(prefix)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(wheel_directory / path.relative_to(prefix))
        symlink_names = [path.name for path in relocate.list_files(prefix) if ".so" in path.name]
        wheel = UnpackedWheel.from_directory(
            wheel_directory, "lib", "0", f"py3-none-{recipe.platform.native_tag}"
        )
        repair_result = repair_wheel(
            wheel, workspace, link_directories, excluded_globs=symlink_names, suffix=""
        )
        shutil.rmtree(repair_result.wheel.dist_info)
        shutil.copytree(repair_result.wheel.directory, prefix, symlinks=True, dirs_exist_ok=True)
        restore_appended_data(prefix, payloads, repair_result.bundled_files)
        return repair_result.wheel.platform_tag.rpartition(".")[2], repair_result.bundled_files
