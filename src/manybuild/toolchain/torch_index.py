"""Install only torch's packages from its index, which also mirrors general-purpose packages.

The index page of each torch package is passed to uv as `--find-links`. The index URL is never
passed. An `explicit` index does not work here: `uv pip` ignores `tool.uv.sources` for an overridden
requirement, such as torch, and for transitive requirements.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from manybuild.errors import ManybuildError

# These packages are built for each accelerator that torch supports, or for each release.
TORCH_PACKAGES = frozenset(
    {"torch", "torchvision", "torchaudio", "torchcodec", "torchao", "xformers", "fbgemm-gpu"}
    | {"triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"}
)
# torch's GPU runtimes, of which PyPI has most versions.
_RUNTIME_PACKAGE = re.compile(r"(nvidia|cuda|rocm|amd)(-[a-z0-9]+)+|rocm")
_UNAVAILABLE = re.compile(r"No solution found|Hash mismatch")
# An S3 bucket, such as PyTorch's, returns HTTP 403 for a missing key.
_MISSING_PAGE = re.compile(r"HTTP status client error \(40[34]\b")
_PACKAGE_NAME = re.compile(r"(?<![\w/+.-])[a-z0-9]+(?:-[a-z0-9]+)*")


class TorchIndex:
    """The package pages to pass to uv. `location` is a URL, a directory of wheels, or empty."""

    def __init__(self, location: str, package_names: Collection[str]) -> None:
        self._location = location
        self._package_names = set(package_names)
        self._missing_names: set[str] = set()

    def add_packages(self, names: Collection[str]) -> bool:
        """Add `names` to the packages of this index. Return whether uv's arguments changed."""
        new_names = set(names) - self._package_names
        self._package_names |= new_names
        return bool(new_names) and "://" in self._location

    def run_command(
        self, command: Callable[[list[str]], str], locked_names: Collection[str] = ()
    ) -> str:
        """Run `command` with uv's `--find-links` options, and return its result.

        If a torch package or one of `locked_names` is missing from the other indexes, add its page
        and retry. uv verifies the hashes of `locked_names`.
        """
        if "://" not in self._location:
            return command(_format_find_links([self._location]) if self._location else [])
        while True:
            names = sorted(self._package_names - self._missing_names)
            pages = {name: url for name in names if (url := self._get_page_url(name))}
            try:
                return command(_format_find_links(pages.values()))
            except ManybuildError as error:
                message = " ".join(error.details)
                missing_names = {name for name, url in pages.items() if url in message} - {"torch"}
                if missing_names and _MISSING_PAGE.search(message):
                    self._missing_names |= missing_names
                elif not self.add_packages(_list_unavailable_packages(message, locked_names)):
                    raise

    def _get_page_url(self, name: str) -> str | None:
        """Return the page of the package `name`, or None if it is missing from a `file:` index."""
        url = f"{self._location.rstrip('/')}/{name}/"
        if not url.startswith("file:"):
            return url
        # For a directory, uv would list its wheels instead of reading the page's links.
        url += "index.html"
        return url if Path.from_uri(url).is_file() else None


def _format_find_links(locations: Iterable[str]) -> list[str]:
    """Return `--find-links` options for `locations` and UV_FIND_LINKS, which they override."""
    user_locations = filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))
    return [f"--find-links={location}" for location in (*locations, *user_locations)]


def _list_unavailable_packages(message: str, locked_names: Collection[str]) -> list[str]:
    return [
        name
        for name in (_PACKAGE_NAME.findall(message) if _UNAVAILABLE.search(message) else ())
        if name in TORCH_PACKAGES or name in locked_names or _RUNTIME_PACKAGE.fullmatch(name)
    ]
