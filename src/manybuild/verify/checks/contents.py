"""Check an artifact for forbidden libraries, absolute RPATHs, missing licenses and size."""

import re

from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.errors import Finding, format_truncated_list
from manybuild.package import sbom
from manybuild.verify import library_families
from manybuild.verify.context import CheckContext, Findings, WarningFinding

_TORCH_PACKAGE_NAME = re.compile(r"(py|lib)?torch(-(cpu|gpu|nightly))?|libtorch\b.*")
# The library directories of distributions and of the GPU vendors' installers.
_SYSTEM_LIBRARY_DIRECTORY = re.compile(r"(/usr(/local)?)?/lib(64|/\w+-linux-\w+)?/*")
_TOOLKIT_DIRECTORY = re.compile(r"/usr/local/cuda[-\d.]*(/.*)?|/opt/rocm[-\d.]*(/.*)?")
_CONDA_PREFIX_PLACEHOLDER = "_placehold"  # Installers replace it with the environment's path.


def check_forbidden_libraries(context: CheckContext) -> Findings:
    def find_library_paths(globs: tuple[str, ...]) -> list[str]:
        return [
            b.path
            for b in context.artifact.binaries
            if library_families.is_binary_in_family(b, globs)
        ]

    # A development package has link-time stubs in a directory that the loader does not search.
    allows_stubs = (
        context.artifact.kind == ArtifactKind.CONDA
        and context.declared_metadata.name.startswith("cuda-")
    )
    if driver_paths := [
        path
        for path in find_library_paths(library_families.DRIVER_GLOBS)
        if not (allows_stubs and "stubs/" in path)
    ]:
        yield Finding(
            cause="driver-bundled",
            evidence="the artifact contains GPU driver libraries: "
            f"{format_truncated_list(driver_paths)}",
            fix="Link against the driver without installing it. It must match the user's kernel "
            "module.",
        )
    is_torch = _TORCH_PACKAGE_NAME.fullmatch(
        context.declared_metadata.name or context.declared_metadata.label
    )
    if (torch_paths := find_library_paths(library_families.TORCH_GLOBS)) and not (
        is_torch or context.exemptions.bundled_torch
    ):
        yield Finding(
            cause="torch-bundled",
            evidence="the artifact contains torch's libraries: "
            f"{format_truncated_list(torch_paths)}",
            fix="A second copy conflicts with the user's torch. Do not install them, and add a "
            "torch axis. If the artifact replaces torch, set verify.bundled-torch = true.",
        )


def check_rpaths(context: CheckContext) -> Findings:
    binaries_by_rpath: dict[str, list[str]] = {}
    for binary in context.non_vendored_binaries:
        for entry in binary.rpaths:
            if not (
                entry.startswith(("$ORIGIN", "${ORIGIN}"))
                or _SYSTEM_LIBRARY_DIRECTORY.fullmatch(entry)
                or (
                    context.artifact.kind == ArtifactKind.CONDA
                    and _CONDA_PREFIX_PLACEHOLDER in entry
                )
                or library_families.matches_any_glob(entry, context.exemptions.search_paths)
            ):
                binaries_by_rpath.setdefault(entry, []).append(binary.path)
    for finding_type in (Finding, WarningFinding):
        entries = [
            entry
            for entry in binaries_by_rpath
            if bool(_TOOLKIT_DIRECTORY.fullmatch(entry)) == (finding_type is WarningFinding)
        ]
        if entries:
            paths = (path for entry in entries for path in binaries_by_rpath[entry])
            directories = (entry or "the current directory" for entry in entries)
            yield finding_type(
                cause="search-path-left",
                evidence=f"the RPATH of {format_truncated_list(paths)} contains "
                f"{format_truncated_list(directories)}",
                fix="The loader would use any library at that path on a user's system. Use RPATH "
                "entries that start with $ORIGIN, for example through CMAKE_INSTALL_RPATH, or "
                "list these in verify.search-paths.",
            )


def check_executable_stack(context: CheckContext) -> Findings:
    binaries = context.exclude_binaries(
        context.native_binaries, context.exemptions.executable_stack
    )
    for finding_type, kinds, consequence in (
        (Finding, ("extension", "library"), "dlopen rejects that from glibc 2.41 on"),
        (Finding, ("program",), "an SELinux policy can deny that"),
        (
            WarningFinding,
            ("static library",),
            "GNU ld propagates that to every binary that links it",
        ),
    ):
        if paths := [b.path for b in binaries if b.needs_executable_stack and b.kind in kinds]:
            yield finding_type(
                cause="executable-stack",
                evidence=f"{format_truncated_list(paths)} requests an executable stack; "
                f"{consequence}",
                fix="The usual cause is an assembly file without a .note.GNU-stack section. Add "
                "the section, or link with -Wl,-z,noexecstack. If the code requires trampolines "
                "for nested functions, list the binary in verify.executable-stack.",
            )


def check_license_texts(context: CheckContext) -> Findings:
    libraries = sbom.list_bundled_libraries(context.artifact)
    if names := [library.name for library in libraries if not library.has_license_text]:
        yield WarningFinding(
            cause="licence-missing",
            evidence=f"no license text was found for the bundled {format_truncated_list(names)}",
            fix="If it is not the project's own code, add its text to the project as "
            "licenses/bundled/NAME/LICENSE, where NAME is its file name before .so.",
        )


def check_size(context: CheckContext) -> Findings:
    artifact, max_size = context.artifact, context.expectations.max_size or 0
    if artifact.size > max_size:
        members_by_size = sorted(
            artifact.members, key=lambda member: -(member.compressed_size or member.size)
        )
        yield Finding(
            cause="artifact-too-large",
            evidence=f"the artifact is {artifact.size:,} bytes, and package.max-size is "
            f"{max_size:,}; the largest files are "
            + ", ".join(member.path for member in members_by_size[:3]),
            fix="Build fewer build.gpu-archs, or depend on other packages for large libraries with "
            "package.exclude. `manybuild inspect` shows the size breakdown.",
        )
