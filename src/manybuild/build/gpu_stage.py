"""Run `test.gpu-command` on artifacts that another host built, and update their manifests."""

import time
from pathlib import Path

from msgspec import structs

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.manifest import SUFFIX, Manifest, TestRecord
from manybuild.artifacts.matching import matches_recipe
from manybuild.binary import artifact as artifacts
from manybuild.build import failure, timeout
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.results import VariantOutcome
from manybuild.build.session import BuildSession
from manybuild.compile.session import CompileStats
from manybuild.config.checks import GPU_TEST_KEY
from manybuild.errors import ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.testing import gpu_compatibility, runner
from manybuild.testing.install import create_test_environment
from manybuild.testing.sandbox import open_sandbox
from manybuild.toolchain import provision
from manybuild.util.files import hash_file, remove_tree
from manybuild.util.variant_log import VariantLog
from manybuild.verify.context import CheckContext
from manybuild.verify.test_result import TestResult
from manybuild.workspace.workspace import Workspace


class GpuTestResult(VariantOutcome, frozen=True, kw_only=True):
    """The result of one variant's GPU test. `artifacts` lists the tested files."""

    recipe: Recipe
    result: TestResult
    seconds: float
    log_path: Path

    @property
    def manifest_paths(self) -> list[Path]:
        """The manifests in which the result was recorded."""
        return [Path(f"{artifact}{SUFFIX}") for artifact in self.artifacts]


def run_variant_gpu_test(
    recipe: Recipe, session: BuildSession, output: OutputDirectory
) -> GpuTestResult:
    log = VariantLog(output.get_log_path(f"{recipe.id}.gpu"), secret_names=recipe.build.secrets)
    records_by_artifact: dict[Path, TestRecord] = {}
    outcome, result = VariantOutcome(), TestResult.PASSED
    try:
        for artifact in _find_testable_artifacts(recipe, session, output):
            with timeout.enforce_timeout(recipe, session):
                _test_artifact(artifact, recipe, session, log, records_by_artifact)
    except Exception as error:  # One variant's failure must not stop the others.
        outcome = failure.diagnose_failure(recipe, error, log, session)
        has_failed = any(
            record.result == TestResult.FAILED for record in records_by_artifact.values()
        )
        result = TestResult.FAILED if has_failed else TestResult.NOT_RUN
    return GpuTestResult(
        recipe=recipe,
        result=result,
        seconds=sum((record.seconds for record in records_by_artifact.values()), 0.0),
        log_path=log.path,
        artifacts=tuple(records_by_artifact),
        error=outcome.error,
        findings=outcome.findings,
    )


def _is_gpu_test_record(record: TestRecord, recipe: Recipe) -> bool:
    return record.variant == recipe.id and record.name == GPU_TEST_KEY


def _find_testable_artifacts(
    recipe: Recipe, session: BuildSession, output: OutputDirectory
) -> list[Path]:
    """Return the artifacts of `recipe` that have a GPU test, verifying their sources and hashes."""

    def is_current(manifest: Manifest) -> bool:
        return (
            matches_recipe(manifest, recipe)
            and manifest.sources.sha256 == session.sources.digest
            # The host cannot install an artifact for another CPU architecture.
            and manifest.recipe["arch"] == recipe.arch
        )

    previous_manifests = output.get_previous_manifests(recipe.id)
    pending_manifests = [
        m
        for m in previous_manifests
        if is_current(m) and any(_is_gpu_test_record(t, recipe) for t in m.tests)
    ]
    if not pending_manifests:
        raise ManybuildError(
            f"the artifacts of {recipe.id} were built from other sources or settings"
            if previous_manifests
            else f"{output.path} contains no artifact of {recipe.id}",
            "Run manybuild build, or copy the output directory from a build of this commit.",
        )
    for manifest in pending_manifests:
        path = output.path / manifest.artifact.file
        if not path.is_file() or hash_file(path) != manifest.artifact.sha256:
            raise ManybuildError(
                f"{path} is missing, or does not match the SHA-256 in its manifest"
            )
    return [output.path / manifest.artifact.file for manifest in pending_manifests]


def _test_artifact(
    artifact: Path,
    variant_recipe: Recipe,
    session: BuildSession,
    log: VariantLog,
    records_by_artifact: dict[Path, TestRecord],
) -> None:
    """Test `artifact`, and add the record to its manifest and to `records_by_artifact`."""
    # A variant's second build produces only a conda package.
    recipe = variant_recipe.split_into_builds()[-1 if artifact.suffix == ".conda" else 0]
    check_context = CheckContext(artifacts.read_artifact(artifact), recipe)
    if skip_reason := gpu_compatibility.get_gpu_test_skip_reason(
        check_context.expectations.gpu_archs, recipe
    ):
        raise ManybuildError(
            f"{GPU_TEST_KEY} cannot run", skip_reason.evidence, findings=[skip_reason]
        )
    workspace = _create_test_workspace(recipe, session, log)
    test_environment = create_test_environment(artifact, recipe, workspace)
    start_time = time.monotonic()

    def record_result(result: str) -> None:
        seconds = round(time.monotonic() - start_time, 3)
        test_record = TestRecord(
            variant=recipe.id, name=GPU_TEST_KEY, result=result, seconds=seconds
        )
        _update_manifest(artifact, test_record, recipe)
        records_by_artifact[artifact] = test_record

    with open_sandbox(check_context, test_environment, workspace) as sandbox:
        try:
            runner.run_test_command(GPU_TEST_KEY, sandbox, workspace.log)
        except ManybuildError:
            record_result("failed")
            raise
    record_result(TestResult.PASSED)
    remove_tree(workspace.directory)


def _create_test_workspace(recipe: Recipe, session: BuildSession, log: VariantLog) -> Workspace:
    workspace = Workspace(
        session.work_directory / f"{recipe.id}.gpu",
        session.sources,
        recipe,
        session.environments,
        log,
        jobs=session.compile_service.job_pool.size,
        source_date_epoch=session.epoch,
        compile_stats=CompileStats(),
        toolchain=provision.provision_test_toolchain(recipe, session.environments),
    )
    workspace.create_directory(session.checkout.get_snapshot())
    if recipe.torch:  # The installed torch lists the libraries that it provides.
        workspace.install_requirements(session.get_build_requirements(recipe))
    return workspace


def _update_manifest(artifact: Path, test_record: TestRecord, recipe: Recipe) -> None:
    """Replace the GPU test record in the manifest of `artifact` with `test_record`.

    The manifest is reread, because each Python version that shares a wheel updates it.
    """
    path = artifact.with_name(artifact.name + SUFFIX)
    if not (manifest := manifests.read_manifest(path)):
        raise ManybuildError(f"{path} was removed during the test")
    tests = [
        test_record if _is_gpu_test_record(other, recipe) else other for other in manifest.tests
    ]
    manifests.write_manifest(path.parent, structs.replace(manifest, tests=tests))
