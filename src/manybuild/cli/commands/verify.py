"""`manybuild verify`"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from manybuild import api
from manybuild.cli import formatting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="wheels, conda packages, archives or libraries",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="DIR",
        help="resolve libraries and symbols in this site-packages directory or conda prefix",
    )


def run_command(arguments: argparse.Namespace) -> int:
    results = api.verify_artifacts(arguments.files, against=arguments.against)
    if arguments.json:
        formatting.print_json(_results_to_json(results))
    else:
        print(formatting.sanitize_text("\n".join(map(_format_result, results))))
    return 0 if all(result.passed for result in results) else 1


def _results_to_json(results: Sequence[api.VerificationResult]) -> dict[str, object]:
    def finding_to_json(finding: api.Finding, path: Path) -> dict[str, object]:
        return {**structs.asdict(finding), "file": path.absolute()}

    return {
        "findings": [finding_to_json(f, r.path) for r in results for f in r.findings],
        "remarks": [finding_to_json(f, r.path) for r in results for f in r.warnings],
        "files": [{"path": r.path.absolute(), "checks": r.checks} for r in results],
    }


def _format_result(result: api.VerificationResult) -> str:
    lines = [f"{result.path.name}: {'ok' if result.passed else 'FAILED'}"]
    for label, findings in (("error", result.findings), ("note", result.warnings)):
        lines += (f"  {label}: {f.cause}: {f.evidence}\n    {f.fix}" for f in findings)
    for outcome in (api.TestResult.PASSED, api.TestResult.NOT_RUN):
        if names := [check.name for check in result.checks if check.result == outcome]:
            lines.append(f"  {outcome}: {', '.join(names)}")
    return "\n".join(lines)
