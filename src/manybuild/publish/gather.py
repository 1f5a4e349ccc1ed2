"""Merge the output directories of several hosts into one."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.manifest import Manifest, TestRecord
from manybuild.errors import ManybuildError
from manybuild.index import entries
from manybuild.index.layout import CONDA_CHANNEL_DIRECTORY
from manybuild.index.storage import link_or_copy, parallel_map
from manybuild.util.files import hash_file
from manybuild.verify.test_result import TestResult


def merge_output_directories(
    output_directory: Path, source_directories: Sequence[Path]
) -> dict[str, str]:
    """Merge `source_directories` into `output_directory`, or copy nothing on a conflict.

    Return the reason for each excluded file.
    """
    exclusions: dict[str, str] = {}

    def read_verified_artifact(path: Path) -> tuple[Path, Manifest] | None:
        artifact = path.with_name(path.name.removesuffix(manifests.SUFFIX))
        try:
            if not (manifest := manifests.read_manifest(path)):
                raise entries.UnverifiedArtifactError("its manifest is corrupted")
            entries.create_index_entry(artifact, manifest)
        except entries.UnverifiedArtifactError as error:
            exclusions[str(artifact)] = str(error)
            return None
        return artifact, manifest

    incoming_manifests = [
        path
        for source_directory in source_directories
        for path in manifests.list_manifest_paths(source_directory)
    ]
    existing_manifests = {
        path
        for path in (output_directory / path.name for path in incoming_manifests)
        if path.exists()
    }
    artifacts_by_name: dict[str, tuple[Path, Manifest]] = {}
    manifest_paths = [*sorted(existing_manifests), *incoming_manifests]
    for artifact, manifest in filter(None, parallel_map(read_verified_artifact, manifest_paths)):
        first_path, previous_manifest = artifacts_by_name.setdefault(
            artifact.name, (artifact, manifest)
        )
        if previous_manifest.artifact.sha256 != manifest.artifact.sha256:
            raise _create_conflict_error(first_path, artifact)
        artifacts_by_name[artifact.name] = first_path, _merge_manifests(previous_manifest, manifest)
    # A file without a manifest may have been published here. A file that does not match its
    # manifest is corrupted.
    for existing_path in (
        *output_directory.iterdir(),
        *output_directory.glob(f"{CONDA_CHANNEL_DIRECTORY}/*/*"),
    ):
        if (
            existing_path.name in artifacts_by_name
            and output_directory / (existing_path.name + manifests.SUFFIX) not in existing_manifests
        ):
            artifact, manifest = artifacts_by_name[existing_path.name]
            if hash_file(existing_path) != manifest.artifact.sha256:
                raise _create_conflict_error(existing_path, artifact)
    for name, (artifact, manifest) in artifacts_by_name.items():
        if artifact != output_directory / name:
            link_or_copy(artifact, output_directory / name)
        if manifests.read_manifest(output_directory / (name + manifests.SUFFIX)) != manifest:
            manifests.write_manifest(output_directory, manifest)
    for source_directory in source_directories:
        _copy_newer_logs(source_directory / "logs", output_directory / "logs")
    return {
        path: reason for path, reason in exclusions.items() if Path(path).parent != output_directory
    }


def _copy_newer_logs(source_directory: Path, target_directory: Path) -> None:
    for log_path in filter(Path.is_file, source_directory.glob("*")):
        log_copy = target_directory / log_path.name
        if not log_copy.exists() or log_copy.stat().st_mtime_ns < log_path.stat().st_mtime_ns:
            target_directory.mkdir(exist_ok=True)
            # Not a hard link, since a build rewrites its log in place.
            shutil.copy2(log_path, log_copy)


def _create_conflict_error(first: Path, second: Path) -> ManybuildError:
    evidence = f"{first} and {second} have the same name and different content"
    return ManybuildError(evidence, "Nothing was merged. Delete the outdated file.")


def _merge_manifests(first: Manifest, second: Manifest) -> Manifest:
    """Merge the variants and test results of two manifests for the same artifact content."""
    if (second.created or 0) > (first.created or 0):
        first, second = second, first
    inputs = [(m.sources.sha256, m.sources.commit, m.sibling_files) for m in (first, second)]
    if inputs[0] != inputs[1]:
        return first
    extra_variants = {
        variant_id: recipe
        for variant_id, recipe in second.variants.items()
        if variant_id not in first.variants
    }
    tests = {(test.variant, test.name): test for test in first.tests}
    for test in second.tests:
        existing_test = tests.setdefault((test.variant, test.name), test)
        tests[test.variant, test.name] = max(existing_test, test, key=_get_result_priority)
    return structs.replace(
        first, variants=first.variants | extra_variants, tests=list(tests.values())
    )


def _get_result_priority(test: TestRecord) -> int:
    """Rank the result of `test`: a failure overrides a pass, which overrides "not run"."""
    priorities: dict[str, int] = {TestResult.NOT_RUN: 0, TestResult.PASSED: 1}
    return priorities.get(test.result, 2)
