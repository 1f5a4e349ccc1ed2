"""The result of a check or a test."""

from enum import StrEnum


class TestResult(StrEnum):
    """A check's or test's outcome, as serialized in manifests and in `--json` output."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"
