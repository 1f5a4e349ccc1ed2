"""Render the index pages for pip and conda, deterministically and from entries alone.

py-rattler's indexer is not used for repodata.json: it drops every package that is not in a local
directory, and it writes a timestamp into each record.
"""

import re
from collections.abc import Iterable, Iterator
from html import escape
from urllib.parse import quote

import msgspec
from packaging.version import Version

from manybuild.index.entries import IndexEntry
from manybuild.index.layout import ARCHIVES_DIRECTORY, CONDA_CHANNEL_DIRECTORY

_API_VERSION = "1.1"  # PEP 700, which adds versions and sizes.
_GENERATOR = "manybuild"
_JSON_META = {"api-version": _API_VERSION, "_generator": _GENERATOR}
_HTML_MARKER = f'<meta name="generator" content="{_GENERATOR}">'
_JSON_MARKER = f'"_generator":"{_GENERATOR}"'

PAGE_PATH_PATTERN = re.compile(
    rf"([^/]+/)?simple/([^/]+/)?index\.(html|json)"
    rf"|{CONDA_CHANNEL_DIRECTORY}/[^/]+/repodata\.json|{ARCHIVES_DIRECTORY}/index\.html"
)


def is_generated_page(page: bytes) -> bool:
    return any(marker.encode() in page[:400] for marker in (_HTML_MARKER, _JSON_MARKER))


def render_pages(entries: Iterable[IndexEntry]) -> dict[str, bytes]:
    """Return the content of each page for `entries`, by path."""
    listings: dict[str, list[IndexEntry]] = {}
    for entry in sorted(entries, key=lambda entry: (entry.listing, entry.file)):
        listings.setdefault(entry.listing, []).append(entry)
    pages: dict[str, bytes] = {}
    projects: dict[str, list[str]] = {}
    for directory, listing_entries in listings.items():
        index_path, _, name = directory.rpartition("/")
        if listing_entries[0].conda:
            # Without a noarch subdir, conda rejects the channel as invalid.
            pages.setdefault(f"{index_path}/noarch/repodata.json", _render_repodata("noarch", []))
            pages[f"{directory}/repodata.json"] = _render_repodata(name, listing_entries)
            continue
        pages[f"{directory}/index.html"] = _render_html_page(
            f"Links for {name}", _format_file_anchors(listing_entries)
        )
        if directory != ARCHIVES_DIRECTORY:
            pages[f"{directory}/index.json"] = _render_project_json(name, listing_entries)
            projects.setdefault(index_path, []).append(name)
    for index_path, names in projects.items():
        anchors = (_format_anchor(name, {"href": f"{quote(name)}/"}) for name in names)
        pages[f"{index_path}/index.html"] = _render_html_page("Projects", anchors)
        pages[f"{index_path}/index.json"] = msgspec.json.encode(
            {"meta": _JSON_META, "projects": [{"name": name} for name in names]}
        )
    return pages


def _format_relative_url(entry: IndexEntry) -> str:
    """Return the URL of `entry`, relative to its page so that it is valid under any base URL.

    The URL is percent-encoded because S3 would decode a literal + as a space.
    """
    return "../" * (entry.listing.count("/") + 1) + quote(entry.path)


def _format_file_anchors(entries: list[IndexEntry]) -> Iterator[str]:
    for entry in entries:
        metadata = entry.metadata_sha256 and f"sha256={entry.metadata_sha256}"
        attributes = {
            "href": f"{_format_relative_url(entry)}#sha256={entry.sha256}",
            "data-requires-python": entry.requires_python,
            "data-core-metadata": metadata,
            "data-dist-info-metadata": metadata,  # Its name before PEP 714.
        }
        yield _format_anchor(entry.file, attributes)


def _format_anchor(text: str, attributes: dict[str, str | None]) -> str:
    attribute_text = "".join(
        f' {name}="{escape(value)}"' for name, value in attributes.items() if value
    )
    return f"<a{attribute_text}>{escape(text)}</a><br>"


def _render_html_page(title: str, anchors: Iterable[str]) -> bytes:
    lines = [
        f'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n{_HTML_MARKER}',
        f'<meta name="pypi:repository-version" content="{_API_VERSION}">',
        f"<title>{escape(title)}</title>\n</head>\n<body>\n<h1>{escape(title)}</h1>",
        *anchors,
        "</body>\n</html>\n",
    ]
    return "\n".join(lines).encode()


def _render_project_json(name: str, entries: list[IndexEntry]) -> bytes:
    # Omits the metadata key's pre-PEP 714 name, on which pip 22.3 to 23.1 crash.
    files = [
        {
            "filename": entry.file,
            "url": _format_relative_url(entry),
            "hashes": {"sha256": entry.sha256},
            "size": entry.size,
            "core-metadata": {"sha256": entry.metadata_sha256} if entry.metadata_sha256 else False,
            **({"requires-python": entry.requires_python} if entry.requires_python else {}),
        }
        for entry in entries
    ]
    stems = (entry.file.removesuffix(".tar.gz") for entry in entries)
    versions = sorted({stem.split("-")[1] for stem in stems}, key=Version)
    return msgspec.json.encode(
        {"meta": _JSON_META, "name": name, "versions": versions, "files": files}
    )


def _render_repodata(subdir: str, entries: list[IndexEntry]) -> bytes:
    return msgspec.json.encode(
        {
            "info": {"subdir": subdir, "_generator": _GENERATOR},
            "packages": {},
            "packages.conda": {entry.file: entry.conda for entry in entries},
            "repodata_version": 1,
        }
    )
