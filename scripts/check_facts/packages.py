"""List conda packages and wheels, and read single files from them."""

import asyncio
import html
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from urllib.parse import unquote, urldefrag, urljoin
from urllib.request import Request, urlopen

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from rattler import Client, Gateway, RepoDataRecord
from rattler.package_streaming import PackageArchive
from remotezip import RemoteZip

PYPI_INDEX_URL = "https://pypi.org/simple"
TIMEOUT_SECONDS = 60


def get_minor_version(version: object) -> str:
    return ".".join(str(version).split(".")[:2])


def extract_group(pattern: str, text: str) -> str:
    """Return the first group of `pattern` in `text`.

    Raises `LookupError` if there is no match, which means that the file's format has changed.
    """
    match = re.search(pattern, text)
    if match is None:
        raise LookupError(f"nothing matches {pattern}")
    return match[1]


def _find_matching_path(paths: Iterable[str], pattern: str) -> str:
    for path in paths:
        if re.search(pattern, path):
            return path
    raise LookupError(f"no file matches {pattern}")


@dataclass(frozen=True)
class Wheel:
    name: str
    version: Version
    python: str  # "3.13t"; empty if it needs no particular CPython
    arch: str
    url: str

    def __str__(self) -> str:
        return f"wheel {self.name} {self.version}"

    def read_files(self, *patterns: str) -> list[bytes]:
        """Return the content of the first file that matches each of `patterns`."""
        with RemoteZip(self.url, timeout=TIMEOUT_SECONDS) as archive:
            return [
                archive.read(_find_matching_path(archive.namelist(), pattern))
                for pattern in patterns
            ]


@dataclass(frozen=True)
class CondaPackage:
    record: RepoDataRecord

    def __str__(self) -> str:
        return f"conda package {self.record.name.normalized} {self.record.version}"

    def list_files(self) -> list[str]:
        """Return the paths of the package's regular files, excluding symlinks."""

        async def fetch_paths() -> list[str]:
            archive = await PackageArchive.from_url(Client(), self.record.url)
            entries = (await archive.paths_json()).paths
            return [str(entry.relative_path) for entry in entries if entry.path_type.hardlink]

        return asyncio.run(fetch_paths())

    def read_files(self, *patterns: str) -> list[bytes]:
        """Return the content of the first file that matches each of `patterns`."""
        paths = self.list_files()

        async def fetch_contents() -> list[bytes]:
            archive = await PackageArchive.from_url(Client(), self.record.url)
            return [
                await archive.read_file(_find_matching_path(paths, pattern)) or b""
                for pattern in patterns
            ]

        return asyncio.run(fetch_contents())


def fetch_page(url: str) -> str:
    request = Request(url, headers={"Accept": "text/html", "User-Agent": "manybuild-check-facts"})
    with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        return str(response.read().decode())


@cache
def list_wheels(project: str, index_url: str = PYPI_INDEX_URL) -> list[Wheel]:
    """Return the Linux wheels of the final releases of `project`, oldest first."""
    page_url = f"{index_url}/{project}/"
    wheels = []
    for link in re.findall(r'href="([^"]+)"', fetch_page(page_url)):
        url = urldefrag(urljoin(page_url, html.unescape(link))).url
        try:
            _, version, _, tags = parse_wheel_filename(unquote(url.rpartition("/")[2]))
        except InvalidWheelFilename:
            continue
        tag = min(tags, key=str)
        platform = re.search(r"linux.*_(x86_64|aarch64)$", tag.platform)
        if platform and not version.is_prerelease:
            python = f"3.{tag.abi[3:]}" if tag.abi.startswith("cp3") else ""
            wheels.append(Wheel(project, version, python, platform[1], url))
    return sorted(wheels, key=lambda wheel: wheel.version)


@cache
def list_conda_records(name: str) -> list[RepoDataRecord]:
    """Return conda-forge's x86_64 packages for the final releases of `name`, oldest first."""
    query = Gateway().query(["conda-forge"], ["linux-64", "noarch"], [name], recursive=False)
    records = [record for subdir in asyncio.run(query) for record in subdir]
    final_records = [record for record in records if re.fullmatch(r"[\d.]+", str(record.version))]
    return sorted(final_records, key=lambda record: (record.version, record.build_number))


def get_newest_conda_packages(name: str) -> dict[str, CondaPackage]:
    """Return the newest package of each minor release of `name`."""
    return {
        get_minor_version(record.version): CondaPackage(record)
        for record in list_conda_records(name)
    }


def get_newest_wheels(project: str) -> dict[str, Wheel]:
    """Return the newest x86_64 wheel of each minor release of `project`."""
    return {
        get_minor_version(wheel.version): wheel
        for wheel in list_wheels(project)
        if wheel.arch == "x86_64"
    }
