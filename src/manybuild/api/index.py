"""Write pip indexes and a conda channel into an output directory."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field

from manybuild.api.plan import freeze_sequences
from manybuild.errors import UsageError
from manybuild.index import update
from manybuild.package.naming import get_artifact_kind
from manybuild.publish.gather import merge_output_directories


class IndexOptions(Struct, frozen=True, kw_only=True):
    output_directory: str | Path
    merge: Sequence[str | Path] = ()  # Other output directories to merge into it first.

    def __post_init__(self) -> None:
        freeze_sequences(self, "merge")


class IndexSummary(Struct, frozen=True, kw_only=True):
    """The artifacts of one kind in a pip index, the conda channel or the page of archives."""

    kind: str
    path: Path
    file_count: int = field(name="files")


class IndexedFile(Struct, frozen=True, kw_only=True):
    path: Path
    sha256: str


class ExcludedFile(Struct, frozen=True, kw_only=True):
    file: str
    reason: str


class IndexResult(Struct, frozen=True, kw_only=True):
    output_directory: Path
    indexes: list[IndexSummary]
    files: list[IndexedFile]  # Empty if no artifact matches its manifest.
    excluded_files: list[ExcludedFile]
    nested_directories: list[Path]  # Subdirectories with artifacts, which are not indexed.


def require_directory(path: str | Path) -> Path:
    """Return the output directory `path`, resolved. Raise `UsageError` if it is not a directory."""
    if not Path(path).is_dir():
        raise UsageError(
            f"{path} is not a directory", "Pass the output directory of `manybuild build`."
        )
    return Path(path).resolve()


def index_artifacts(options: IndexOptions) -> IndexResult:
    """Merge `options.merge` into the output directory, and index its verified artifacts.

    Raise `ManybuildError` if two files have the same name and different content, and `UsageError`
    if a page that another tool wrote would be replaced.
    """
    merge_directories = list(map(require_directory, options.merge))
    if merge_directories:
        Path(options.output_directory).mkdir(parents=True, exist_ok=True)
    directory = require_directory(options.output_directory)
    merge_exclusions = merge_output_directories(directory, merge_directories)
    index_scan = update.index_directory(directory)
    exclusions = sorted((merge_exclusions | index_scan.exclusions).items())
    entries = sorted(index_scan.entries, key=lambda entry: entry.file)
    # A listing is a project of an index, a subdir of the channel, or the page of archives.
    file_counts = Counter(
        (get_artifact_kind(entry.file), entry.listing.rpartition("/")[0] or entry.listing)
        for entry in entries
    )
    return IndexResult(
        output_directory=directory,
        indexes=[
            IndexSummary(kind=kind, path=directory / path, file_count=count)
            for (kind, path), count in sorted(file_counts.items())
        ],
        files=[IndexedFile(path=directory / entry.path, sha256=entry.sha256) for entry in entries],
        excluded_files=[ExcludedFile(file=file, reason=reason) for file, reason in exclusions],
        nested_directories=[directory / name for name in sorted(index_scan.nested_sites)],
    )
