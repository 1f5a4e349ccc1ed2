"""Check binaries against the variant's CPU architecture, C++ ABI and minimum glibc version."""

from manybuild.binary import manylinux
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.binary.binary_info import BinaryInfo
from manybuild.errors import Finding, format_truncated_list
from manybuild.verify.context import CheckContext, Findings, WarningFinding


def check_architecture(context: CheckContext) -> Findings:
    archs, declared_archs = context.expected_archs or frozenset(), context.declared_metadata.archs
    if declared_archs and not archs <= declared_archs:
        yield Finding(
            cause="architecture-mismatch",
            evidence=f"this variant is for {format_truncated_list(archs)}, but its name declares "
            f"{format_truncated_list(sorted(declared_archs))}",
            fix="The project sets its own platform tag. Let the build backend set it.",
        )
    archs = archs if declared_archs is None else declared_archs & archs
    host_binaries = [binary for binary in context.non_vendored_binaries if binary.arch]
    mismatches = [binary for binary in host_binaries if binary.arch not in archs]
    if not mismatches:
        return
    # A binary for another architecture is treated as a helper or test data, unless there are no
    # others or another binary loads it.
    required_names = {
        name for binary in host_binaries if binary.arch in archs for name in binary.needed
    }
    required_names -= {binary.name for binary in host_binaries if binary.arch in archs}
    fatal_mismatches = [b for b in mismatches if b.kind == "extension" or b.name in required_names]
    fatal_mismatches = (
        mismatches if len(mismatches) == len(host_binaries) and archs else fatal_mismatches
    )
    summary = format_truncated_list(
        f"{binary.path} is for {binary.arch}" for binary in fatal_mismatches or mismatches
    )
    yield (Finding if fatal_mismatches else WarningFinding)(
        cause="architecture-mismatch",
        evidence=f"the artifact is for {format_truncated_list(sorted(archs)) or 'any platform'}, "
        f"and {summary}",
        fix="Make the build use $CC and $CXX, and tag the artifact for its platform. If a binary "
        "intentionally targets another CPU architecture, list it in verify.vendored.",
    )


def check_cxx_abi(context: CheckContext) -> Findings:
    expected_abi = str(context.expectations.abi)
    for binary in context.exclude_binaries(context.project_binaries, context.exemptions.any_abi):
        if binary.kind != "program" and (
            mismatch := _describe_abi_mismatch(binary, expected_abi, context)
        ):
            yield Finding(
                cause="cxx11-abi-mismatch",
                evidence=f"this is a {expected_abi} variant, and {binary.path} {mismatch}",
                fix="Remove the project's own _GLIBCXX_USE_CXX11_ABI, and rebuild any C++ library "
                "that it links. If this binary exposes no C++ interface, list it in "
                "verify.any-abi.",
            )


def _describe_abi_mismatch(
    binary: BinaryInfo, expected_abi: str, context: CheckContext
) -> str | None:
    other_abi = "cxx11" if expected_abi == "pre-cxx11" else "pre-cxx11"
    evidence = binary.abi_evidence
    imported_symbol = evidence.imports.get(other_abi)
    # Imports from another library in the artifact, such as a vendored one, are internal.
    if imported_symbol and not any(
        imported_symbol in b.symbols.exported for b in context.artifact.binaries
    ):
        return f"imports the {other_abi} symbol {imported_symbol}"
    if expected_abi in evidence.imports:
        is_consistent = binary.kind == "extension" or other_abi not in evidence.exports
    elif evidence.exports:
        # Nothing links against an extension, so its exports may come from any static library.
        examples = evidence.exports | evidence.runtime
        is_consistent = (
            expected_abi in examples
            if binary.kind == "extension"
            else other_abi not in evidence.exports
        )
    else:
        is_consistent = expected_abi in evidence.runtime or other_abi not in evidence.runtime
    if is_consistent:
        return None
    if other_abi in evidence.exports:
        return f"exports the {other_abi} symbol {evidence.exports[other_abi]}"
    return f"uses only the {other_abi} standard library, as in {evidence.runtime[other_abi]}"


def check_min_system_versions(context: CheckContext) -> Findings:
    glibc, sort_key = context.expectations.min_glibc, manylinux.get_version_sort_key
    policies = [p for p in manylinux.load_policies() if sort_key(p.glibc) <= sort_key(glibc or "")]
    violations: dict[str, dict[str, list[str]]] = {"glibc-too-old": {}, "libstdcxx-too-old": {}}
    for binary in context.native_binaries:
        versions = context.artifact.get_system_symbol_versions(binary)
        required_glibc = manylinux.find_newest_version(versions, "GLIBC")
        if required_glibc and sort_key(required_glibc) > sort_key(glibc or ""):
            violations["glibc-too-old"].setdefault(f"GLIBC_{required_glibc}", []).append(
                binary.path
            )
        # A conda environment provides libstdc++.
        if policies and binary.arch and context.artifact.kind != ArtifactKind.CONDA:
            non_glibc_versions = [
                version for version in versions if not version.startswith("GLIBC_")
            ]
            if missing_versions := policies[-1].find_missing_versions(
                binary.arch, non_glibc_versions
            ):
                newest_version = max(
                    missing_versions, key=lambda name: (name.startswith("GLIBCXX"), sort_key(name))
                )
                violations["libstdcxx-too-old"].setdefault(newest_version, []).append(binary.path)
    target_systems = f"systems with glibc {glibc}" if glibc else "systems with musl"
    for cause, paths in violations.items():
        if paths:
            newest_version = max(paths, key=sort_key)
            yield Finding(
                cause=cause,
                evidence=f"the artifact targets {target_systems}, which do not provide the "
                f"{newest_version} that {format_truncated_list(paths[newest_version])} requires",
                fix="Build every binary with the managed toolchain, or increase toolchain.glibc, "
                "which determines the platform tag.",
            )
