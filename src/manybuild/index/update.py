"""Update the index pages in a `Storage` to match its artifacts."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, structs

from manybuild.artifacts.manifest import SUFFIX
from manybuild.errors import UsageError
from manybuild.index import pages
from manybuild.index.entries import METADATA_SUFFIX, IndexEntry
from manybuild.index.scan import IndexScan
from manybuild.index.storage import DirectoryStorage, link_or_copy, parallel_map
from manybuild.package import naming, wheel_file
from manybuild.util.files import write_atomic


class PageChanges(Struct, frozen=True):
    pages_to_write: dict[str, bytes]
    paths_to_remove: list[str]


def compute_page_changes(index_scan: IndexScan, entries: Iterable[IndexEntry]) -> PageChanges:
    expected_pages = pages.render_pages(entries)
    paths = list(filter(pages.PAGE_PATH_PATTERN.fullmatch, index_scan.files))
    existing_pages = dict(
        zip(paths, parallel_map(index_scan.storage.read_bytes, paths), strict=True)
    )
    nested_sites = index_scan.nested_sites
    expected_directories = {path.partition("/")[0] for path in expected_pages}
    if conflicting_directories := nested_sites & expected_directories:
        raise UsageError(
            f"{min(conflicting_directories)}/ contains the artifacts of a nested site, and this "
            "index requires that directory",
            "Move the nested site.",
        )
    if third_party_pages := [
        path
        for path in expected_pages
        if path in existing_pages and not pages.is_generated_page(existing_pages[path])
    ]:
        raise UsageError(
            f"{third_party_pages[0]} was not written by manybuild",
            "Replacing it would drop the packages that it lists.",
            "Use a separate directory, or delete the page.",
        )
    return PageChanges(
        {path: page for path, page in expected_pages.items() if existing_pages.get(path) != page},
        [
            path
            for path, page in existing_pages.items()
            if path not in expected_pages
            and pages.is_generated_page(page)
            and path.partition("/")[0] not in nested_sites
        ],
    )


def write_pages(index_scan: IndexScan, entries: Iterable[IndexEntry]) -> list[str]:
    """Update the pages that list `entries`, and return the paths that changed."""
    changes = compute_page_changes(index_scan, entries)
    # Write deeper pages first, so that an index never lists a project that has no page yet.
    for depth in sorted({path.count("/") for path in changes.pages_to_write}, reverse=True):
        pages_at_depth = [
            item for item in changes.pages_to_write.items() if item[0].count("/") == depth
        ]
        parallel_map(lambda item: index_scan.storage.write_bytes(*item), pages_at_depth)
    for path in changes.paths_to_remove:
        index_scan.storage.remove_file(path)
    return [*changes.pages_to_write, *changes.paths_to_remove]


def list_available_entries(index_scan: IndexScan) -> list[IndexEntry]:
    """Return the entries of `index_scan` whose files exist, so that no page has a broken link."""
    return [
        entry
        if entry.file + METADATA_SUFFIX in index_scan.files
        else structs.replace(entry, metadata_sha256=None)
        for entry in index_scan.entries
        if entry.path in index_scan.files
    ]


def index_directory(root: Path) -> IndexScan:
    """Write the index pages into the output directory `root`, so that installers can use it."""
    storage = DirectoryStorage(root)
    index_scan = IndexScan(storage)
    # Raises on a conflict, before anything is written.
    compute_page_changes(index_scan, index_scan.entries)
    for cached_entry in list(index_scan.artifacts.values()):
        if (entry := cached_entry.entry).file in index_scan.newly_hashed_files:
            index_scan.files |= {
                path: storage.get_stamp(path) for path in _write_companion_files(entry, root)
            }
            index_scan.record_artifact(
                entry, True, cached_entry.origin, sidecar_path=entry.file + SUFFIX
            )
    write_pages(index_scan, list_available_entries(index_scan))
    for path in (
        index_scan.files.keys() - index_scan.artifacts.keys() - index_scan.exclusions.keys()
    ):
        if "/" not in path and path.endswith(naming.ARTIFACT_SUFFIXES):
            index_scan.exclusions[path] = "it has no manifest"
    if index_scan.artifacts:
        index_scan.save_cache()
    return index_scan


def _write_companion_files(entry: IndexEntry, root: Path) -> list[str]:
    """Write the conda channel copy or the metadata file of `entry`. Return the modified paths."""
    if entry.conda:
        link_or_copy(root / entry.file, root / entry.path)
        return [entry.file, entry.path]  # A new hard link changes the ctime of both.
    if entry.metadata_sha256:
        write_atomic(
            root / (entry.file + METADATA_SUFFIX), wheel_file.read_wheel_metadata(root / entry.file)
        )
        return [entry.file + METADATA_SUFFIX]
    return []
