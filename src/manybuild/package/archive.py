"""Create a relocatable .tar.gz for C and C++ users."""

import json
from pathlib import Path

from manybuild import __version__
from manybuild.backends.install_prefix import PREFIX_DIRECTORIES, add_files
from manybuild.errors import create_diagnosed_error
from manybuild.package import (
    cmake_package,
    dependencies,
    naming,
    relocate,
    sbom,
    soname_aliases,
    tarball,
)
from manybuild.package.build_paths import remove_build_paths
from manybuild.package.repairer import get_repairer
from manybuild.package.staging import StagingTree
from manybuild.workspace.workspace import Workspace

BUILD_INFO_FILE = "BUILD-INFO.json"


def create_archive(staging_tree: StagingTree, workspace: Workspace) -> Path:
    recipe, archive_directory = workspace.recipe, workspace.directory / "archive"
    prefix = archive_directory / "files"
    if staging_tree.wheel:
        _copy_contents_from_wheel(staging_tree, workspace, prefix)
    else:
        staging_tree.copy_to(prefix)
    cmake_package.add_cmake_package_if_missing(
        prefix, staging_tree.name, staging_tree.version, recipe
    )
    platform_tag, bundled_libraries = get_repairer(workspace).repair_prefix(prefix, workspace)

    name, version = naming.apply_label(staging_tree.name, staging_tree.version, recipe)
    documents_directory = prefix / "share" / staging_tree.name
    bundled_libraries += dependencies.find_copied_libraries(prefix, workspace.toolchain)
    sbom.write_sbom_and_licenses(documents_directory, name, version, bundled_libraries, workspace)
    license_directory = Path("share", staging_tree.name, "licenses")
    add_files(
        ((path, license_directory / path.name) for path in staging_tree.license_files), prefix
    )
    remove_build_paths(prefix, workspace)
    head = workspace.sources.head
    build_info = {
        "name": name,
        "version": version,
        "commit": head.commit if head else None,
        "dirty": bool(workspace.sources.modified_files),
        "variant": recipe.id,
        "axes": {"accel": recipe.accel, "abi": recipe.abi, "arch": recipe.arch, **recipe.axes},
        "gpu_archs": recipe.gpu_archs,
        "platform": platform_tag,
        "manybuild": __version__,
    }
    (prefix / BUILD_INFO_FILE).write_text(json.dumps(build_info, indent=2) + "\n")
    root_name = f"{name}-{version}"
    # If each Python version has a separate build, it also has a separate archive.
    is_python_independent = not recipe.python or (
        staging_tree.wheel and staging_tree.wheel.supports_multiple_pythons
    )
    python_suffix = "" if is_python_independent else f"-{recipe.interpreter.abi_tag}"
    return tarball.write_tar_gz(
        archive_directory / f"{root_name}{python_suffix}-{platform_tag}.tar.gz",
        prefix,
        root_name,
        workspace.source_date_epoch,
        workspace.jobs,
    )


def _copy_contents_from_wheel(
    staging_tree: StagingTree, workspace: Workspace, prefix: Path
) -> None:
    default_globs = [
        f"*/{name}" for name in PREFIX_DIRECTORIES if any(staging_tree.root.glob(f"*/{name}/"))
    ]
    globs = workspace.recipe.package.contents or default_globs
    if not globs:
        raise create_diagnosed_error(
            "contents-missing",
            "the wheel has no lib or include directory to create an archive from",
            'Select the files to archive: package.contents = ["pkg/lib*.so", "include/**"].',
        )
    relocate.add_glob_matches(globs, [staging_tree.root, workspace.project_directory], prefix)
    soname_aliases.symlink_duplicates(prefix)
