"""Break down artifact sizes by GPU architecture."""

from collections.abc import Iterable

from msgspec import Struct

from manybuild.binary import gpu_code
from manybuild.plan.axes import format_variant_id
from manybuild.report.results import ArtifactSummary, VariantReport


class SizeBreakdown(Struct, frozen=True, kw_only=True):
    name: str  # The variant's id without its Python, which has little effect on size.
    compressed_bytes: int
    bytes_by_gpu_arch: dict[str, int]  # This and `other_bytes` are uncompressed sizes.
    other_bytes: dict[str, int]

    @property
    def uncompressed_bytes(self) -> int:
        return sum(self.bytes_by_gpu_arch.values()) + sum(self.other_bytes.values())


def get_size_breakdown(file: ArtifactSummary, name: str) -> SizeBreakdown:
    parts = {
        part.removeprefix(gpu_code.SIZE_CATEGORY_PREFIX): size
        for part, size in file.size_breakdown.items()
    }
    gpu_archs = gpu_code.sort_gpu_archs(part for part in parts if part not in file.size_breakdown)
    other_bytes = {part: size for part, size in parts.items() if part in file.size_breakdown}
    return SizeBreakdown(
        name=name,
        compressed_bytes=file.size,
        bytes_by_gpu_arch={gpu_arch: parts[gpu_arch] for gpu_arch in gpu_archs},
        other_bytes=other_bytes,
    )


def list_gpu_archs(breakdowns: Iterable[SizeBreakdown]) -> list[str]:
    """Return the GPU architectures in any of `breakdowns`, sorted."""
    return gpu_code.sort_gpu_archs(
        gpu_arch for breakdown in breakdowns for gpu_arch in breakdown.bytes_by_gpu_arch
    )


def list_largest_breakdowns(results: Iterable[VariantReport]) -> list[SizeBreakdown]:
    """Return the largest artifact of each variant over all Pythons, in descending size."""
    breakdowns = []
    for result in results:
        non_python_axes = {axis: value for axis, value in result.axes.items() if axis != "python"}
        name = format_variant_id(non_python_axes) if non_python_axes else "all"
        breakdowns += [
            get_size_breakdown(file, name) for file in result.files if file.size_breakdown
        ]
    by_name: dict[str, SizeBreakdown] = {}
    for breakdown in sorted(breakdowns, key=lambda breakdown: -breakdown.uncompressed_bytes):
        by_name.setdefault(breakdown.name, breakdown)
    return list(by_name.values())
