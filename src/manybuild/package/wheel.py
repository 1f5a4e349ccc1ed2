"""Create a repaired wheel with the variant's label."""

import shutil
from pathlib import Path

from manybuild.backends.install_prefix import PREFIX_DIRECTORIES
from manybuild.errors import create_diagnosed_error
from manybuild.package import (
    naming,
    relocate,
    sbom,
    soname_aliases,
)
from manybuild.package.build_paths import remove_build_paths
from manybuild.package.repairer import get_repairer
from manybuild.package.staging import StagingTree
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.plan.recipe import Recipe
from manybuild.workspace.workspace import Workspace


def create_wheel(staging_tree: StagingTree, workspace: Workspace) -> Path:
    recipe, directory = workspace.recipe, workspace.directory / "wheel"
    wheel = (
        staging_tree.wheel.copy_to(directory / "files")
        if staging_tree.wheel
        else _create_wheel_from_prefix(staging_tree, directory / "files", recipe)
    )
    wheel.set_name_and_version(*naming.apply_label(staging_tree.name, staging_tree.version, recipe))
    apply_package_metadata(wheel, recipe)
    files = (path for path in relocate.list_files(wheel.directory) if not path.is_symlink())
    if not any(map(recipe.platform.is_binary, files)):
        if wheel.platform_tag == "any":
            remove_build_paths(wheel.directory, workspace)
            return wheel.write_wheel(
                directory, workspace.source_date_epoch, core_count=workspace.jobs
            )
        raise create_diagnosed_error(
            "native-code-missing",
            f"the wheel is tagged {wheel.platform_tag} but contains no native code",
            "The build skipped its extension. Check the log for the reason, and for a build "
            "option that forces compilation.",
        )
    wheel, bundled_files = get_repairer(workspace).repair_wheel(wheel, workspace)
    sbom.write_sbom_and_licenses(
        wheel.dist_info, wheel.name, wheel.version, bundled_files, workspace
    )
    remove_build_paths(wheel.directory, workspace)
    return wheel.write_wheel(directory, workspace.source_date_epoch, core_count=workspace.jobs)


def apply_package_metadata(wheel: UnpackedWheel, recipe: Recipe) -> None:
    """Write the requirements, summary and description of `recipe` into the metadata of `wheel`."""
    package = recipe.package
    for requirement in (
        *package.requires,
        *([naming.format_torch_requirement(recipe)] if recipe.torch else []),
    ):
        wheel.add_requirement(requirement)
    wheel.set_description(package.summary, package.description)


def _create_wheel_from_prefix(
    staging_tree: StagingTree, directory: Path, recipe: Recipe
) -> UnpackedWheel:
    """Create a wheel from an install prefix. A prefix of libraries becomes a package directory."""
    root = next(staging_tree.root.glob("lib/python3*/site-packages"), staging_tree.root)
    is_library_prefix = root == staging_tree.root and any(
        (root / name).is_dir() for name in PREFIX_DIRECTORIES
    )
    package = staging_tree.name.replace("-", "_").replace(".", "_").lower()
    soname_aliases.copy_for_wheel(root, directory / package if is_library_prefix else directory)
    names = [path.name for path in relocate.list_files(directory)]
    tags = "py3-none"
    if any(".cpython-" in name and name.endswith(".so") for name in names) or (
        recipe.python and not is_library_prefix
    ):
        tags = f"{recipe.interpreter.interpreter_tag}-{recipe.interpreter.abi_tag}"
    wheel = UnpackedWheel.from_directory(
        directory, staging_tree.name, staging_tree.version, f"{tags}-{recipe.platform.native_tag}"
    )
    for license_file in staging_tree.license_files:
        (wheel.dist_info / "licenses").mkdir(exist_ok=True)
        shutil.copy(license_file, wheel.dist_info / "licenses")
    return wheel
