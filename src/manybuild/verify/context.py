"""The input and result types that all checks share."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from manybuild.binary.artifact import Artifact
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.binary.binary_info import BinaryInfo
from manybuild.errors import Finding
from manybuild.plan.recipe import Recipe
from manybuild.verify import description, expectations, library_families

Findings = Iterator[Finding]

# Install locations of a wheel's .data subdirectories, relative to lib/python3.x/site-packages.
_WHEEL_DATA_PREFIXES = {
    "platlib": "",
    "purelib": "",
    "scripts": "../../../bin/",
    "data": "../../../",
}
_SITE_PACKAGES = re.compile(r"^((\.\./){3})?lib/python3\.\d+t?/site-packages")
# The module directory of a version-independent conda package, for any Python that installs it.
ANY_SITE_PACKAGES = "lib/python3.x/site-packages/"


class WarningFinding(Finding, frozen=True, kw_only=True):
    """A finding that is reported but does not fail verification."""


class CheckContext:
    def __init__(self, artifact: Artifact, recipe: Recipe | None = None) -> None:
        """`artifact` must have been read with its symbols and digests."""
        self.artifact = artifact
        self.declared_metadata = description.read_declared_metadata(artifact)
        self.has_recipe = recipe is not None
        self.expectations = (
            expectations.get_recipe_expectations(recipe, self.declared_metadata)
            if recipe
            else expectations.infer_expectations_from_name(self.declared_metadata)
        )
        self.exemptions = self.expectations.exemptions

    @cached_property
    def expected_archs(self) -> frozenset[str] | None:
        if self.expectations.uses_toolchain_file:
            return None
        return (
            frozenset([self.expectations.arch])
            if self.expectations.arch
            else self.declared_metadata.archs
        )

    @cached_property
    def non_vendored_binaries(self) -> list[BinaryInfo]:
        """All binaries except those that match `verify.vendored`."""
        return self.exclude_binaries(self.artifact.binaries, self.exemptions.vendored)

    @cached_property
    def native_binaries(self) -> list[BinaryInfo]:
        """The non-vendored binaries, excluding those for other CPUs, such as debugger helpers."""
        return [
            b
            for b in self.non_vendored_binaries
            if not self.expected_archs or b.arch in (None, *self.expected_archs)
        ]

    @cached_property
    def project_binaries(self) -> list[BinaryInfo]:
        """The native binaries, excluding bundled third-party libraries."""
        return [
            binary for binary in self.native_binaries if not library_families.is_bundled(binary)
        ]

    def exclude_binaries(
        self, binaries: Iterable[BinaryInfo], globs: tuple[str, ...]
    ) -> list[BinaryInfo]:
        """Return the `binaries` whose file name and install path match none of `globs`."""
        return [
            binary
            for binary in binaries
            if not library_families.matches_any_glob(binary.name, globs)
            and not library_families.matches_any_glob(self.get_install_path(binary.path), globs)
        ]

    def get_install_path(self, path: str) -> str:
        """Return the install path of the artifact member `path`.

        The result is relative to site-packages for a wheel, and otherwise to the prefix.
        """
        data_match = re.fullmatch(r"[^/]+\.data/(\w+)/(.+)", path)
        if (
            self.artifact.kind == ArtifactKind.WHEEL
            and data_match
            and data_match[1] in _WHEEL_DATA_PREFIXES
        ):
            return _WHEEL_DATA_PREFIXES[data_match[1]] + data_match[2]
        if self.artifact.kind == ArtifactKind.CONDA and path.startswith("site-packages/"):
            return ANY_SITE_PACKAGES + path.removeprefix("site-packages/")
        return path.removeprefix(self._root_directory_prefix)

    def list_rpath_directories(self, binary: BinaryInfo) -> list[str]:
        """Return the `$ORIGIN`-relative RPATH entries of `binary`, as install paths."""
        origin = posixpath.dirname(self.get_install_path(binary.path)) or "."
        origin_matches = (re.fullmatch(r"\$(?:ORIGIN|\{ORIGIN\})(/.*)?", p) for p in binary.rpaths)
        directories = [
            posixpath.normpath(origin + (match[1] or "")) for match in origin_matches if match
        ]
        if self.artifact.kind == ArtifactKind.WHEEL:  # From .data back into site-packages.
            return [
                posixpath.normpath(_SITE_PACKAGES.sub(".", directory)) for directory in directories
            ]
        if self.artifact.kind == ArtifactKind.CONDA:
            generic_directories = (
                _SITE_PACKAGES.sub(ANY_SITE_PACKAGES.rstrip("/"), directory)
                for directory in directories
            )
            return list(dict.fromkeys([*directories, *generic_directories]))
        return directories

    @cached_property
    def _root_directory_prefix(self) -> str:
        top_level_names = {
            "".join(member.path.partition("/")[:2]) for member in self.artifact.members
        }
        has_single_root = self.artifact.kind == ArtifactKind.ARCHIVE and len(top_level_names) == 1
        return (
            root_name
            if has_single_root and (root_name := top_level_names.pop()).endswith("/")
            else ""
        )
