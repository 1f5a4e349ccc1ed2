"""Verify artifacts against their own names, metadata and manifests."""

import logging
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from manybuild.artifacts.manifest import SUFFIX as MANIFEST_SUFFIX
from manybuild.build.standalone import verify_file
from manybuild.errors import Finding, UsageError
from manybuild.verify.runner import CheckResult

_logger = logging.getLogger(__name__)


class VerificationResult(Struct, frozen=True, kw_only=True):
    path: Path
    findings: tuple[Finding, ...]  # The failures.
    warnings: tuple[Finding, ...]
    checks: tuple[CheckResult, ...]

    @property
    def passed(self) -> bool:
        return not self.findings


def verify_artifact(path: str | Path, *, against: str | Path | None = None) -> VerificationResult:
    """Run the static checks on the artifact at `path`. A failed check is a result, not an error.

    `against` is a site-packages directory or conda prefix in which to resolve its dependencies.
    """
    environment_root = Path(against) if against else None
    if environment_root and not environment_root.is_dir():
        raise UsageError(
            f"--against {against} is not a directory",
            "Pass a site-packages directory or a conda prefix.",
        )
    _logger.info("verifying %s", path)
    report = verify_file(Path(path), environment_root)
    for check in report.checks:
        _logger.debug("check %s: %s in %.3f s", check.name, check.result, check.seconds)
    return VerificationResult(
        path=Path(path),
        findings=tuple(report.findings),
        warnings=tuple(report.warnings),
        checks=tuple(report.checks),
    )


def verify_artifacts(
    paths: str | Path | Iterable[str | Path], *, against: str | Path | None = None
) -> tuple[VerificationResult, ...]:
    """Verify each of `paths` once, as `verify_artifact` does.

    Directories, manifests and `.metadata` files are ignored, so `paths` may list all of `dist`.
    """
    if isinstance(paths, str | Path):
        paths = [paths]
    artifact_paths = [
        path
        for path in dict.fromkeys(map(Path, paths))
        if not (path.name.endswith((MANIFEST_SUFFIX, ".metadata")) or path.is_dir())
    ]
    if not artifact_paths:
        raise UsageError(
            "no artifact to verify: directories and manifests are ignored",
            "Pass the artifact files, as in dist/*.",
        )
    return tuple(verify_artifact(path, against=against) for path in artifact_paths)
