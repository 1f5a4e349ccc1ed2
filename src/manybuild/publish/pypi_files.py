"""Check a wheel or an sdist against the rules of warehouse's forklift/legacy.py and metadata.py."""

import configparser
import email.utils
import gzip
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import email_validator
import rfc3986
import trove_classifiers
from packaging.metadata import Metadata, RawMetadata, parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from rfc3986.exceptions import ValidationError
from rfc3986.validators import Validator

_MAX_SUMMARY_LENGTH = 512
_MAX_URL_LABEL_LENGTH = 32
_MAX_VERSION_LENGTH = 128
_MAX_COMPRESSION_RATIO = 50
_MIN_SIZE_FOR_RATIO_CHECK = 64 << 20
_PLATFORM = re.compile(
    r"any|linux_armv[67]l|(manylinux(1|2010|2014)|(many|musl)linux_\d+_\d+|android|ios|macosx)_.+"
    r"|win.+"
)
# zipfile raises RuntimeError for an encrypted member or an unknown compression method.
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    RuntimeError,
)
_FIX_METADATA = "Correct the project's metadata, and rebuild."
_FIX_ARCHIVE = "Correct what the project's build backend packages, and rebuild."


class Violation(NamedTuple):
    reason: str
    fix: str


def find_violations(path: Path, *, allow_local_version: bool = False) -> list[Violation]:
    """Return the reasons for which PyPI would reject the wheel or sdist at `path`."""
    check_archive = _check_wheel if path.suffix == ".whl" else _check_sdist
    try:
        return list(check_archive(path, allow_local_version))
    except _ARCHIVE_ERRORS as error:
        return [Violation(f"PyPI rejects unreadable archives ({error})", _FIX_ARCHIVE)]


def _check_wheel(path: Path, allow_local_version: bool) -> Iterator[Violation]:
    for platform in sorted({tag.platform for tag in parse_wheel_filename(path.name)[3]}):
        if not _PLATFORM.fullmatch(platform):
            yield Violation(
                f"PyPI rejects wheels tagged {platform}",
                "Exclude variants that are not portable, such as sanitizer builds, with --only.",
            )
    stem = "-".join(path.name.split("-")[:2])
    with zipfile.ZipFile(path) as archive:
        members, names = archive.infolist(), archive.namelist()
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            yield Violation("PyPI rejects compression methods other than deflate", _FIX_ARCHIVE)
        max_size = max(_MIN_SIZE_FOR_RATIO_CHECK, _MAX_COMPRESSION_RATIO * path.stat().st_size)
        if sum(member.file_size for member in members) > max_size:
            yield Violation(
                f"PyPI rejects wheels with a compression ratio over {_MAX_COMPRESSION_RATIO}",
                "Remove large files of repeated bytes, such as zero-filled arrays.",
            )
        if len(set(names)) < len(names):
            yield Violation("PyPI rejects wheels with duplicate member names", _FIX_ARCHIVE)
        dist_info = f"{stem}.dist-info"
        required = [f"{dist_info}/{name}" for name in ("METADATA", "WHEEL", "RECORD")]
        if required[0] in names:
            raw = parse_email(archive.read(required[0]))[0]
            required += (f"{dist_info}/licenses/{name}" for name in _list_license_files(raw))
            yield from _check_metadata(raw, stem, allow_local_version)
        yield from _check_members(names, required)
        if (entry_points := f"{dist_info}/entry_points.txt") in names:
            yield from _check_entry_points(archive.read(entry_points))


def _check_sdist(path: Path, allow_local_version: bool) -> Iterator[Violation]:
    with tarfile.open(path, "r:gz") as archive:
        members = {member.name: member for member in archive}
        if any(m.issparse() or m.type == tarfile.CONTTYPE for m in members.values()):
            yield Violation("PyPI rejects sparse and contiguous tar members", _FIX_ARCHIVE)
        if len(roots := {name.partition("/")[0] for name in members}) != 1:
            yield Violation("PyPI requires an sdist to have one top-level directory", _FIX_ARCHIVE)
            return
        (root,) = roots
        required = [f"{root}/PKG-INFO"]
        if (member := members.get(required[0])) and member.isfile():
            file = archive.extractfile(member)
            assert file
            raw = parse_email(file.read())[0]
            required += (f"{root}/{name}" for name in _list_license_files(raw))
            yield from _check_metadata(raw, path.name.removesuffix(".tar.gz"), allow_local_version)
        elif member:
            yield Violation("PyPI requires PKG-INFO to be a regular file", _FIX_ARCHIVE)
        yield from _check_members(list(members), required)


def _list_license_files(raw: RawMetadata) -> list[str]:
    """Return the License-File values of `raw`, or [] if its metadata version is below 2.4."""
    is_standard = raw.get("metadata_version") not in ("1.0", "1.1", "1.2", "2.1", "2.2", "2.3")
    return raw.get("license_files", []) if is_standard else []


def _check_members(names: list[str], required: Iterable[str]) -> Iterator[Violation]:
    for name in sorted(set(required) - set(names)):
        yield Violation(f"PyPI requires the archive member {name}", _FIX_ARCHIVE)
    for name in names:
        if name.startswith("/") or posixpath.normpath(name) != name.rstrip("/"):
            yield Violation(f"PyPI rejects the unnormalized member path {name!r}", _FIX_ARCHIVE)
            return


def _check_entry_points(content: bytes) -> Iterator[Violation]:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    try:
        parser.read_string(content.decode())
    except (configparser.Error, UnicodeError) as error:
        yield Violation(f"PyPI rejects invalid entry_points.txt ({error})", _FIX_METADATA)
        return
    if parser.defaults():
        yield Violation("PyPI rejects an entry point group named DEFAULT", _FIX_METADATA)
    for group in filter(parser.has_section, ("console_scripts", "gui_scripts")):
        for name in parser[group]:
            if not re.fullmatch(r"(?!\.+$)[\w.-]+", name):
                yield Violation(f"PyPI rejects a script named {name!r}", _FIX_METADATA)


def _check_metadata(raw: RawMetadata, stem: str, allow_local_version: bool) -> Iterator[Violation]:
    """Yield the violations in the metadata `raw`. `stem` is the file name's NAME-VERSION part."""
    try:
        metadata = Metadata.from_raw(raw)
    except ExceptionGroup as group:
        for error in group.exceptions:
            # Before version 77, setuptools writes License-File under an older metadata version.
            is_old_setuptools = str(error).startswith("license-file introduced")
            fix = "Build with setuptools 77 or later." if is_old_setuptools else _FIX_METADATA
            yield Violation(f"PyPI rejects invalid metadata ({error})", fix)
        return
    expected_stem = f"{canonicalize_name(metadata.name).replace('-', '_')}-{metadata.version}"
    if stem != expected_stem:
        yield Violation(f"PyPI requires a file name that starts with {expected_stem}", _FIX_ARCHIVE)
    if metadata.version.local and not allow_local_version:
        yield Violation(
            "PyPI rejects local versions (the segment after +)",
            'Set package.naming = "suffix", or publish only the variants of package.default with '
            "--only, and the others to a private index.",
        )
    if len(metadata.version.public) > _MAX_VERSION_LENGTH:
        yield Violation(
            f"PyPI rejects versions over {_MAX_VERSION_LENGTH} characters", "Set package.version."
        )
    if len(metadata.summary or "") > _MAX_SUMMARY_LENGTH:
        yield Violation(
            f"PyPI rejects a summary over {_MAX_SUMMARY_LENGTH} characters", "Set package.summary."
        )
    yield from _check_requirements(raw)
    yield from _check_classifiers(metadata.classifiers or [])
    yield from _check_urls(metadata)
    for field in (metadata.author_email, metadata.maintainer_email):
        if address := email.utils.parseaddr(field or "")[1]:
            try:
                email_validator.validate_email(address, check_deliverability=False)
            except email_validator.EmailNotValidError as error:
                reason = f"PyPI rejects the email address {address!r} ({error})"
                yield Violation(reason, _FIX_METADATA)


def _check_requirements(raw: RawMetadata) -> Iterator[Violation]:
    fields = (raw.get("requires_dist"), raw.get("provides_dist"), raw.get("obsoletes_dist"))
    for text in (text for field in fields for text in field or []):
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            yield Violation(f"PyPI rejects the invalid requirement {text!r}", _FIX_METADATA)
            continue
        if requirement.url:
            yield Violation(
                f"PyPI rejects requirements by URL, such as the one on {requirement.name}",
                "Specify the requirement by name and version.",
            )


def _check_classifiers(classifiers: list[str]) -> Iterator[Violation]:
    for name in classifiers:
        if name.startswith("Private ::"):
            yield Violation(
                "PyPI rejects projects classified as Private", "Publish to a private index."
            )
        elif name not in trove_classifiers.classifiers:
            yield Violation(
                f"PyPI rejects the unknown or deprecated classifier {name!r}",
                "Correct the classifier. If it is new on PyPI, upgrade trove-classifiers.",
            )


def _check_urls(metadata: Metadata) -> Iterator[Violation]:
    project_urls = metadata.project_urls or {}
    for label in project_urls:
        if not 0 < len(label) <= _MAX_URL_LABEL_LENGTH:
            yield Violation(
                f"PyPI requires URL labels of 1 to {_MAX_URL_LABEL_LENGTH} characters, "
                f"not {label!r}",
                _FIX_METADATA,
            )
    validator = Validator().allow_schemes("http", "https").require_presence_of("scheme")
    validator.check_validity_of("scheme", "host", "port", "path", "query")
    for url in (*filter(None, [metadata.home_page, metadata.download_url]), *project_urls.values()):
        try:
            validator.validate(rfc3986.uri_reference(url).normalize())
        except ValidationError:
            yield Violation(f"PyPI accepts only http and https URLs, not {url!r}", _FIX_METADATA)
