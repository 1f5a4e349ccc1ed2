"""Describe the contents of an artifact, and its system requirements."""

import logging
import sys
from pathlib import Path

from msgspec import Struct

from manybuild.binary.artifact import Artifact, read_artifact
from manybuild.binary.instruction_sets import sort_extensions
from manybuild.binary.manylinux import is_system_library
from manybuild.verify.compatibility import (
    Compatibility,
    analyze_compatibility,
    list_compiler_warnings,
)
from manybuild.verify.library_families import is_bundled
from manybuild.verify.size_breakdown import compute_size_breakdown

MAX_DECODED_MEGABYTES = 8

_logger = logging.getLogger(__name__)


class ArtifactInspection(Struct, frozen=True, kw_only=True):
    artifact: Artifact
    compatibility: Compatibility
    warnings: tuple[str, ...]  # Known miscompilations of the nvcc versions that built it.
    external_libraries: tuple[str, ...]  # DT_NEEDED, except bundled and system libraries.
    bundled_paths: frozenset[str]  # The paths of the bundled third-party binaries.
    instruction_sets: tuple[str, ...]  # The x86-64 extensions of all decoded binaries.
    size_breakdown: dict[str, int]  # Uncompressed bytes by category, largest first.


def inspect_artifact(path: str | Path, *, decode_all: bool = False) -> ArtifactInspection:
    """Read the wheel, conda package, archive or binary at `path`, without executing its code.

    A binary with more than `MAX_DECODED_MEGABYTES` of code is disassembled only if `decode_all`.
    """
    _logger.info("reading %s", path)
    max_code_bytes = sys.maxsize if decode_all else MAX_DECODED_MEGABYTES * 10**6
    artifact = read_artifact(Path(path), max_code_bytes=max_code_bytes)
    binaries = artifact.binaries
    return ArtifactInspection(
        artifact=artifact,
        compatibility=analyze_compatibility(artifact),
        warnings=tuple(list_compiler_warnings(artifact)),
        external_libraries=_list_external_libraries(artifact),
        bundled_paths=frozenset(binary.path for binary in binaries if is_bundled(binary)),
        instruction_sets=sort_extensions(
            {name for binary in binaries for name in binary.instruction_sets or ()}
        ),
        size_breakdown=compute_size_breakdown(artifact),
    )


def _list_external_libraries(artifact: Artifact) -> tuple[str, ...]:
    sonames = {binary.soname for binary in artifact.binaries}
    needed_names = {name for binary in artifact.binaries for name in binary.needed}
    external_names = needed_names - artifact.file_names - sonames
    return tuple(sorted(name for name in external_names if not is_system_library(name)))
