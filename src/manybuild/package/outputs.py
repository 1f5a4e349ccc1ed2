"""Create all artifacts that a recipe requests from one build."""

from pathlib import Path

from manybuild.package import archive, conda, tarball, wheel
from manybuild.package.naming import DEBUG_SUFFIX
from manybuild.package.secret_scan import reject_secrets
from manybuild.package.staging import stage_build_output
from manybuild.project.metadata import ProjectMetadata
from manybuild.workspace.build_output import BuildOutput
from manybuild.workspace.workspace import Workspace

_PACKAGERS = {"wheel": wheel.create_wheel, "archive": archive.create_archive}


def create_artifacts(
    build_output: BuildOutput, workspace: Workspace, project: ProjectMetadata, pythons: list[str]
) -> dict[Path, list[str]]:
    """Map each created artifact to the subset of `pythons` that it supports.

    `pythons` are the versions that share this build.
    """
    staging_tree = stage_build_output(build_output, workspace, project)
    output_kinds = workspace.recipe.package.outputs or (
        "wheel" if build_output.is_wheel else "archive",
    )
    artifacts: dict[Path, list[str]] = {}
    for kind in dict.fromkeys(output_kinds):
        if kind == "conda":
            artifacts |= conda.create_conda_packages(staging_tree, workspace, pythons)
        elif kind != "sdist":  # build/sdist.py creates the sdist from the sources.
            artifacts[_PACKAGERS[kind](staging_tree, workspace)] = pythons
    if staging_tree.debug_directory:
        stem = next(iter(artifacts)).stem.removesuffix(".tar")
        target = workspace.directory / (stem + DEBUG_SUFFIX)
        tarball.write_tar_gz(
            target, staging_tree.debug_directory, stem, workspace.source_date_epoch, workspace.jobs
        )
        artifacts[target] = pythons
    for artifact in artifacts:
        reject_secrets(artifact, workspace.recipe.build.secrets)
    return artifacts
