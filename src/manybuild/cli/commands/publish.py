"""`manybuild publish`"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from manybuild import api
from manybuild.cli import formatting, selection
from manybuild.cli.formatting import format_count, format_size
from manybuild.errors import format_truncated_list

_MAX_LISTED_ITEMS = 12
_GPU_TEST_LABELS = {
    "passed": "passed",
    "failed": "FAILED",
    "not run": "NOT RUN",
    "none": "not configured",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("directory", type=Path, metavar="DIR", help="an output directory, such as dist")
    add_argument(
        "--to",
        metavar="TARGET",
        help="a directory, an s3://, gs:// or az:// URL, a server's upload URL, pypi or testpypi",
    )
    selection.add_arguments(parser, project_argument="--project")
    parser.set_defaults(project=None)
    add_argument("--check", action="store_true", help="only check the release, without uploading")
    add_argument(
        "--dry-run", action="store_true", help="compare with the --to target, and write nothing"
    )
    add_argument(
        "--check-url", metavar="URL", help="the server's index URL (default: simple/ below --to)"
    )
    add_argument("--max-size", metavar="SIZE", help="the target's file size limit (PyPI: 100MiB)")
    add_argument(
        "--max-project-size", metavar="SIZE", help="PyPI's project size limit (default: 10GiB)"
    )
    add_argument(
        "--before-tag",
        action="store_true",
        help="with --check: accept a local version that the release's tag will remove",
    )
    add_argument(
        "--require-gpu-tests",
        action="store_true",
        help="reject a GPU variant whose test.gpu-command has not passed",
    )
    add_argument(
        "--allow-dirty",
        action="store_true",
        help="accept artifacts whose sources differ from their commit",
    )
    add_argument(
        "--allow-mixed-sources",
        action="store_true",
        help="accept artifacts of this version that were built from other sources",
    )


def run_command(arguments: argparse.Namespace) -> int:
    options = api.PublishOptions(
        output_directory=arguments.directory,
        target=arguments.to,
        project=arguments.project,
        config=arguments.config,
        overrides=arguments.set,
        only=arguments.only,
        shard=arguments.shard,
        check=arguments.check,
        dry_run=arguments.dry_run,
        check_url=arguments.check_url,
        max_size=arguments.max_size,
        max_project_size=arguments.max_project_size,
        before_tag=arguments.before_tag,
        require_gpu_tests=arguments.require_gpu_tests,
        allow_dirty=arguments.allow_dirty,
        allow_mixed_sources=arguments.allow_mixed_sources,
    )
    result = api.publish_release(options, on_event=_print_event)
    if arguments.json:
        formatting.print_json(result)
    else:
        print("\n".join([*_format_release(result), *_format_outcome(result)]))
    return 1 if result.findings else 0


def _print_event(event: api.Notice | api.FileUploaded) -> None:
    if isinstance(event, api.FileUploaded):
        formatting.print_note(f"uploaded {event.file} ({format_size(event.size)})")
    else:
        formatting.print_notice(event)


def _format_release(result: api.PublishResult) -> Iterator[str]:
    if result.files:
        commit = f" of commit {result.commit[:10]}" if result.commit else ""
        dirty_suffix = ", with uncommitted changes" if result.dirty else ""
        yield (
            f"{result.version}{commit}{dirty_suffix}: "
            f"{format_count(len(result.variants), 'variant')}, "
            f"{format_count(len(result.files), 'file')}, "
            f"{format_size(sum(file.size for file in result.files))}"
        )
    if result.modified_files:
        yield f"  modified files: {format_truncated_list(result.modified_files, _MAX_LISTED_ITEMS)}"
    if result.mixed_sources and not result.findings:
        yield "  not all artifacts were built from the project's current sources"
    for test_result, label in _GPU_TEST_LABELS.items():
        if ids := [key for key, value in result.gpu_tests.items() if value == test_result]:
            yield f"  GPU tests {label}: {format_truncated_list(ids, _MAX_LISTED_ITEMS)}"
    for test_name, ids in result.skipped_tests.items():
        yield f"  {test_name} NOT RUN: {format_truncated_list(ids, _MAX_LISTED_ITEMS)}"
    if result.excluded_files:
        yield f"  excluded: {format_count(len(result.excluded_files), 'file')} of other releases"


def _format_outcome(result: api.PublishResult) -> Iterator[str]:
    if result.findings:
        for finding in result.findings:
            yield f"error: {finding.cause}: {finding.evidence}\n  {finding.fix}"
        yield "Nothing was published."
    elif result.target:
        for file in result.files:
            if file.status == api.UploadStatus.WOULD_UPLOAD:
                yield f"  would upload {file.file}"
        counts = Counter(file.status for file in result.files)
        summary = ", ".join(f"{status} {count}" for status, count in counts.items())
        yield f"{result.target}: {summary}"
    else:
        yield "The release is complete."
