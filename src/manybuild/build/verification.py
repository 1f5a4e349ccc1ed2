"""Verify and test an artifact before it is published."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from manybuild.artifacts.manifest import TestRecord
from manybuild.binary import artifact as artifacts
from manybuild.errors import Finding, ManybuildError
from manybuild.package import sbom
from manybuild.package.provenance import BundledLibrary
from manybuild.plan.recipe import Recipe
from manybuild.testing import dynamic_linking, shebangs, static_linking
from manybuild.testing import runner as testing
from manybuild.testing.external_libraries import create_library_resolver
from manybuild.testing.install import create_test_environment
from manybuild.testing.sandbox import Sandbox, open_sandbox
from manybuild.verify import runner, size_breakdown
from manybuild.verify.checks import origin
from manybuild.verify.context import CheckContext
from manybuild.verify.runner import Check
from manybuild.workspace.workspace import Workspace


class VerificationResult(Struct, frozen=True):
    records: list[TestRecord]
    warnings: list[Finding]  # Findings that do not fail the variant.
    size_breakdown: dict[str, int]
    bundled_libraries: list[BundledLibrary] = []


def verify_artifact(
    artifact: Path, covered_recipes: list[Recipe], workspace: Workspace
) -> VerificationResult:
    """Verify, install and test `artifact`. Raise `ManybuildError` if a check or test fails.

    `covered_recipes` starts with the workspace's recipe, followed by those of the other compatible
    Python versions.
    """
    builder_recipe, result = covered_recipes[0], VerificationResult([], [], {})
    with testing.record_timed_test(result.records, builder_recipe, "verify.read"):
        context = CheckContext(
            artifacts.read_artifact(artifact, with_symbols=True, with_digests=True), builder_recipe
        )
    result.size_breakdown.update(size_breakdown.compute_size_breakdown(context.artifact))
    result.bundled_libraries.extend(sbom.list_bundled_libraries(context.artifact))
    run_checks(
        context, [*origin.list_checks(workspace), *runner.STANDALONE_CHECKS], workspace, result
    )
    if builder_recipe.uses_toolchain_file:
        run_checks(context, [runner.make_linking_check(None)], workspace, result)
        result.records.extend(
            record for recipe in covered_recipes for record in testing.list_skipped_tests(recipe)
        )
        return result
    for recipe in covered_recipes:
        with testing.record_timed_test(result.records, recipe, "install"):
            test_environment = create_test_environment(artifact, recipe, workspace)
        if recipe is builder_recipe:
            resolver = create_library_resolver(context, test_environment, workspace)
            run_checks(context, [runner.make_linking_check(resolver)], workspace, result)
        with open_sandbox(context, test_environment, workspace) as sandbox:
            if recipe is builder_recipe:
                run_checks(context, _list_installed_checks(sandbox, workspace), workspace, result)
            result.records.extend(testing.run_tests(context, sandbox, workspace))
    return result


def _list_installed_checks(sandbox: Sandbox, workspace: Workspace) -> list[Check]:
    return [
        Check(
            "loader",
            lambda context: dynamic_linking.check_dynamic_linking(context, sandbox, workspace),
        ),
        Check(
            "static-libraries",
            lambda context: static_linking.check_static_libraries(context, sandbox, workspace),
        ),
        Check("scripts", lambda context: shebangs.check_interpreters(context, sandbox)),
    ]


def run_checks(
    context: CheckContext, checks: Iterable[Check], workspace: Workspace, result: VerificationResult
) -> None:
    report = runner.run_checks(context, checks)
    for label, findings in (("note", report.warnings), ("finding", report.findings)):
        for finding in findings:
            workspace.log.write_line(f"manybuild: {label}: {finding.cause}: {finding.evidence}")
    if report.findings:
        raise ManybuildError(
            f"{context.artifact.path.name} failed verification",
            *(finding.evidence for finding in report.findings),
            findings=report.findings,
        )
    result.warnings.extend(report.warnings)
    result.records.extend(
        TestRecord(
            variant=workspace.recipe.id,
            name=f"verify.{check.name}",
            result=check.result,
            seconds=check.seconds,
        )
        for check in report.checks
    )
