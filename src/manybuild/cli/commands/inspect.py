"""`manybuild inspect`"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from manybuild import api
from manybuild.api.inspect import MAX_DECODED_MEGABYTES
from manybuild.cli.formatting import (
    format_count,
    format_size,
    format_table,
    print_json,
    sanitize_text,
)

_MAX_SHOWN_BINARIES = 8
_MIN_LISTED_FILE_PERCENT = 5
_SUPPORT_DESCRIPTIONS = {
    "native": "runs on",
    "ptx": "JIT-compiles PTX on",
    "partly": "only some binaries run on",
    "no": "does not run on",
}

type _Row = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="a wheel, conda package, archive or library, built by any tool",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"show every binary instead of the largest {_MAX_SHOWN_BINARIES}, and detect the "
        f"instruction sets of binaries with over {MAX_DECODED_MEGABYTES} MB of code",
    )


def run_command(arguments: argparse.Namespace) -> int:
    inspection = api.inspect_artifact(arguments.file, decode_all=arguments.all)
    if arguments.json:
        print_json(_inspection_to_json(inspection))
        return 0
    binaries = sorted(inspection.artifact.binaries, key=lambda binary: -binary.size)
    visible_binaries = binaries if arguments.all else binaries[:_MAX_SHOWN_BINARIES]
    blocks = [_format_summary(inspection), *map(_format_binary, visible_binaries)]
    if omitted_count := len(binaries) - len(visible_binaries):
        blocks.append(f"and {omitted_count:,} smaller; --all shows every binary")
    blocks.append(_format_size_breakdown(inspection))
    print(sanitize_text("\n\n".join(blocks)))
    return 0


def _inspection_to_json(inspection: api.ArtifactInspection) -> dict[str, object]:
    artifact = inspection.artifact
    files = [
        {
            "path": binary.path,
            "kind": binary.kind,
            "size": binary.size,
            "arch": binary.arch,
            "instruction_sets": binary.instruction_sets,
            "gpu_archs": binary.gpu_archs,
            "gpu_code": binary.gpu_code,
            "cuda": binary.cuda_versions,
            "cxx_abi": binary.cxx_abi,
            "cxx_abi_evidence": binary.abi_evidence,
            "glibc": binary.min_glibc,
            "glibcxx": binary.min_glibcxx,
            "soname": binary.soname,
            "needed": binary.needed,
            "search_paths": binary.rpaths,
            "bundled": binary.path in inspection.bundled_paths,
        }
        for binary in artifact.binaries
    ]
    return {
        "path": artifact.path.absolute(),
        "kind": artifact.kind,
        "size": artifact.size,
        "gpu_archs": artifact.gpu_archs,
        "runs_on": inspection.compatibility,
        "warnings": inspection.warnings,
        "needs": inspection.external_libraries,
        "space": inspection.size_breakdown,
        "files": files,
    }


def _format_summary(inspection: api.ArtifactInspection) -> str:
    artifact, compatibility = inspection.artifact, inspection.compatibility
    heading = f"{artifact.path.name}: {artifact.kind}, {format_size(artifact.size)}"
    bundled_names = []
    if artifact.kind != api.ArtifactKind.BINARY:
        uncompressed_size = format_size(sum(member.size for member in artifact.members))
        heading += f", {uncompressed_size} in {format_count(len(artifact.members), 'file')}"
        bundled_names = [b.name for b in artifact.binaries if b.path in inspection.bundled_paths]
    if not artifact.binaries:
        return f"{heading}\n  It contains no Linux binary and no GPU code."
    rows = [
        *(list(_iterate_gpu_rows(compatibility)) or [("GPUs", "no GPU code of its own")]),
        *_iterate_driver_rows(compatibility),
        *(("Warning", warning) for warning in inspection.warnings),
        ("CPU", _format_instruction_sets(inspection.instruction_sets, artifact.binaries)),
        *_iterate_linux_rows(compatibility),
        ("Needs", " ".join(inspection.external_libraries)),
        ("Bundles", " ".join(bundled_names)),
    ]
    visible_rows, previous_title = [], ""
    for title, text in rows:
        if text:
            visible_rows.append(("" if title == previous_title else title, text))
            previous_title = title
    return f"{heading}\n{format_table(visible_rows, '  ')}"


def _iterate_gpu_rows(compatibility: api.Compatibility) -> Iterator[_Row]:
    for level, description in _SUPPORT_DESCRIPTIONS.items():
        names = [
            f"{gpu.gpu_arch} ({gpu.examples})" if gpu.examples else gpu.gpu_arch
            for gpu in compatibility.gpus
            if gpu.support == level
        ]
        if names:
            yield "GPUs", f"{description} {', '.join(names)}"


def _iterate_driver_rows(compatibility: api.Compatibility) -> Iterator[_Row]:
    for driver in compatibility.drivers:
        text = f"{driver.min_version} or later" if driver.min_version else "one that supports it"
        if driver.min_version_for_ptx and driver.min_version_for_ptx != driver.min_version:
            text += f"; {driver.min_version_for_ptx} or later to compile its PTX"
        yield "Driver", f"for CUDA {driver.cuda}, {text}"


def _iterate_linux_rows(compatibility: api.Compatibility) -> Iterator[_Row]:
    if not compatibility.arch:
        return
    text = compatibility.arch
    if min_versions := _format_min_versions(compatibility.min_glibc, compatibility.min_glibcxx):
        text += f", {min_versions}"
        if compatibility.manylinux:
            text += f" ({compatibility.manylinux})"
    yield "Linux", text
    if compatibility.distributions:
        yield "Linux", f"runs on {', '.join(compatibility.distributions)}, and later"


def _format_instruction_sets(names: Sequence[str], binaries: Sequence[api.BinaryInfo]) -> str:
    """Format the instruction set `names` that were detected in `binaries`."""
    x86_binaries = [binary for binary in binaries if binary.arch == "x86_64"]
    decoded_count = sum(binary.instruction_sets is not None for binary in x86_binaries)
    if not decoded_count:
        return ""
    text = f"has code for {' '.join(names)}" if names else "only baseline x86-64 code"
    if decoded_count < len(x86_binaries):
        text += f" ({decoded_count} of {len(x86_binaries)} binaries decoded)"
    return text


def _format_min_versions(glibc: str | None, glibcxx: str | None) -> str:
    return ", ".join(filter(None, [glibc and f"glibc {glibc}", glibcxx and f"GLIBCXX_{glibcxx}"]))


def _format_binary(binary: api.BinaryInfo) -> str:
    def format_code_sizes(*kinds: str) -> str:
        return ", ".join(
            f"{code.gpu_arch} {format_size(code.size)}"
            for code in binary.gpu_code
            if code.kind in kinds
        )

    rows = {
        "machine code": format_code_sizes("sm", "amd"),
        "PTX": format_code_sizes("compute"),
        "LTO IR": format_code_sizes("lto"),
        "CUDA": ", ".join(binary.cuda_versions),
        "CPU": _format_instruction_sets(binary.instruction_sets or (), [binary]),
        "C++ ABI": binary.cxx_abi if binary.arch else "",
        "min versions": _format_min_versions(binary.min_glibc, binary.min_glibcxx),
        "needs": " ".join(binary.needed),
        "RPATH": ":".join(binary.rpaths),
    }
    description = " ".join(filter(None, [binary.arch, binary.kind]))
    table = format_table([(title, text) for title, text in rows.items() if text], "  ")
    return f"{binary.path}: {description}, {format_size(binary.size)}\n{table}"


def _format_size_breakdown(inspection: api.ArtifactInspection) -> str:
    artifact, total_bytes = inspection.artifact, sum(inspection.size_breakdown.values())
    binary_paths = {binary.path for binary in artifact.binaries}
    large_files = [
        (f"{member.path} (in other files)", member.size)
        for member in artifact.members
        if member.path not in binary_paths
        and 100 * member.size > _MIN_LISTED_FILE_PERCENT * total_bytes
    ]
    rows = [
        (format_size(size), f"{size / total_bytes:.0%}", label)
        for label, size in [*inspection.size_breakdown.items(), *large_files]
    ]
    return f"Uncompressed size by category\n{format_table(rows, '  ')}"
