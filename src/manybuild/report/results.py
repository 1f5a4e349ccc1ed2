"""Read each variant's result from its build record and manifests, without opening artifacts."""

from pathlib import Path

from msgspec import Struct, field

from manybuild.artifacts import build_record as records
from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.build_record import NO_RESULT, BuildRecord, SkippedRecord
from manybuild.artifacts.manifest import Manifest, get_worst_result
from manybuild.config.checks import GPU_TEST_KEY
from manybuild.diagnose import grouping
from manybuild.diagnose.rule_database import UNKNOWN_CAUSE
from manybuild.errors import Finding, UsageError
from manybuild.verify.test_result import TestResult

FAILED, INCOMPLETE = "failed", "incomplete"
FAILED_ON_GPU = "failed on GPU"
_CHECK_PREFIX = "verify."
_MAX_ANALYZED_GROUPS = 20  # Finding a group's common axes iterates over the entire matrix.


class ArtifactSummary(Struct, frozen=True, kw_only=True):
    name: str
    size: int
    size_breakdown: dict[str, int] = field(name="space")
    tests: dict[str, str]  # The result of each test, by test name.
    # The checks that passed. An inapplicable check does not count as a skipped test.
    checks: list[str]


class VariantReport(Struct, frozen=True, kw_only=True):
    id: str
    axes: dict[str, str]
    status: str  # The record's, or INCOMPLETE, FAILED_ON_GPU or NO_RESULT.
    error: str | None = None
    files: list[ArtifactSummary] = []
    record: BuildRecord | None = None

    @property
    def findings(self) -> list[Finding]:
        return self.record.findings if self.record else []

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def passed_count(self) -> int:
        return sum(
            result == TestResult.PASSED for file in self.files for result in file.tests.values()
        )

    @property
    def skipped_tests(self) -> list[str]:
        tests = (test for file in self.files for test in file.tests.items())
        return list(dict.fromkeys(name for name, result in tests if result == TestResult.NOT_RUN))

    @property
    def skipped_cpu_tests(self) -> list[str]:
        return [name for name in self.skipped_tests if name != GPU_TEST_KEY]

    @property
    def log_path(self) -> str:
        """The log that explains `status`, relative to the output directory."""
        suffix = ".gpu.log" if self.status == FAILED_ON_GPU else ".log"
        return f"logs/{self.id}{suffix}"

    @property
    def gpu_test(self) -> str | None:
        """`passed`, `failed`, `not run` or `none`; None unless a GPU variant has artifacts."""
        if not self.files or self.axes.get("accel", "cpu") == "cpu":
            return None
        return get_worst_result({file.tests.get(GPU_TEST_KEY) for file in self.files}) or "none"


class ResultGroup(Struct, frozen=True, kw_only=True):
    """Variants whose results have the same cause. `results[0]` is the representative."""

    results: list[VariantReport]
    common_axes: str  # As in "all and only cuda-13.0".
    findings: list[Finding]

    @property
    def has_known_cause(self) -> bool:
        return any(finding.cause != UNKNOWN_CAUSE for finding in self.findings)


class BuildReport(Struct, frozen=True, kw_only=True):
    project: str
    commits: list[str]
    results: list[VariantReport]  # In the order of the matrix.
    skipped: list[SkippedRecord]

    def group_failures(self) -> list[ResultGroup]:
        def get_signature(result: VariantReport) -> grouping.Signature:
            if result.status != FAILED:
                return result.status, ""
            return grouping.get_error_signature(result)

        groups = grouping.group_by_error(self._list_builders_first(), get_signature)
        return [
            self._create_group(
                rank,
                group_results,
                group_results[0].findings if group_results[0].status == FAILED else [],
            )
            for rank, group_results in enumerate(sorted(groups, key=len, reverse=True))
        ]

    def group_warnings(self) -> list[ResultGroup]:
        groups = grouping.group_by_warning(self._list_builders_first())
        groups.sort(key=lambda group: len(group[1]), reverse=True)
        return [
            self._create_group(rank, group_results, [warning])
            for rank, (warning, group_results) in enumerate(groups)
        ]

    def _list_builders_first(self) -> list[VariantReport]:
        """Return `results` with the variants that were built before those that reuse a wheel."""
        return sorted(self.results, key=lambda r: bool(r.record and r.record.served_by))

    def _create_group(
        self, rank: int, group_results: list[VariantReport], findings: list[Finding]
    ) -> ResultGroup:
        # A single variant has no common axes to report.
        if len(group_results) == 1 or rank >= _MAX_ANALYZED_GROUPS:
            return ResultGroup(results=group_results, common_axes="", findings=findings)
        ids = {result.id for result in group_results}
        other_axes = [r.axes for r in self.results if r.id not in ids and r.status != NO_RESULT]
        common_axes = grouping.describe_common_axes(
            [result.axes for result in group_results], other_axes
        )
        return ResultGroup(results=group_results, common_axes=common_axes, findings=findings)


def read_report(directory: Path) -> BuildReport:
    table, build_records = records.read_matrix_table(directory), records.read_all_records(directory)
    manifests_by_file = {m.artifact.file: m for m in manifests.read_manifests(directory)}
    if not (build_records or manifests_by_file):
        raise UsageError(
            f"{directory} contains no build results",
            "Pass the output directory of `manybuild build`, such as dist.",
        )
    axes = (table.variants if table else {}) | {
        record_id: r.axes for record_id, r in build_records.items()
    }
    files_by_variant: dict[str, list[str]] = {}
    for name, manifest in manifests_by_file.items():
        for variant_id in manifest.variants:
            files_by_variant.setdefault(variant_id, []).append(name)
        axes.setdefault(manifest.builder_id, manifest.recipe.get("axes", {}))
    results = []
    for variant_id, variant_axes in axes.items():
        record = build_records.get(variant_id)
        names = record.artifacts if record else files_by_variant.get(variant_id, [])
        results.append(
            _create_variant_report(
                variant_id,
                variant_axes,
                record,
                {name: manifests_by_file.get(name) for name in names},
                directory,
            )
        )
    reported_manifests = [
        manifests_by_file[file.name] for result in results for file in result.files
    ]
    return BuildReport(
        project=", ".join(
            sorted(
                {r.project for r in build_records.values()}
                | {m.project for m in reported_manifests}
            )
        ),
        commits=sorted(
            {
                sources.commit[:12] + (" (dirty)" if sources.dirty else "")
                for manifest in reported_manifests
                if (sources := manifest.sources).commit
            }
        ),
        results=results,
        skipped=table.skipped if table else [],
    )


def _create_variant_report(
    variant_id: str,
    axes: dict[str, str],
    record: BuildRecord | None,
    artifacts: dict[str, Manifest | None],
    directory: Path,
) -> VariantReport:
    if record and record.status == FAILED:
        return VariantReport(
            id=variant_id, axes=axes, status=FAILED, error=record.error or FAILED, record=record
        )
    files = []
    for name, manifest in artifacts.items():
        path = directory / name
        if not manifest or variant_id not in manifest.variants:
            problem = "has no manifest for this variant, so it counts as untested"
        elif not path.is_file():
            problem = "is not in the output directory"
        elif path.stat().st_size != manifest.artifact.size:
            problem = "is not the file that was tested"
        else:
            files.append(_summarize_artifact(variant_id, manifest))
            continue
        error = f"it was built, but {name} {problem}"
        return VariantReport(
            id=variant_id, axes=axes, status=INCOMPLETE, error=error, record=record
        )
    # `manybuild test` records this failure after the build.
    if any(file.tests.get(GPU_TEST_KEY) == TestResult.FAILED for file in files):
        error = f"it was built, but {GPU_TEST_KEY} failed: see logs/{variant_id}.gpu.log"
        return VariantReport(
            id=variant_id, axes=axes, status=FAILED_ON_GPU, error=error, files=files, record=record
        )
    status = record.status if record else "built" if files else NO_RESULT
    return VariantReport(id=variant_id, axes=axes, status=status, files=files, record=record)


def _summarize_artifact(variant_id: str, manifest: Manifest) -> ArtifactSummary:
    checks = [test for test in manifest.tests if test.name.startswith(_CHECK_PREFIX)]
    variant_tests = (
        test
        for test in manifest.tests
        if test.variant == variant_id and not test.name.startswith(_CHECK_PREFIX)
    )
    return ArtifactSummary(
        name=manifest.artifact.file,
        size=manifest.artifact.size,
        size_breakdown=manifest.artifact.size_breakdown,
        tests={test.name: test.result for test in variant_tests},
        checks=[
            test.name.removeprefix(_CHECK_PREFIX)
            for test in checks
            if test.result == TestResult.PASSED
        ],
    )
