"""Break an artifact's size down by category."""

from collections import Counter

from manybuild.binary import gpu_code
from manybuild.binary.artifact import Artifact
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.verify import library_families


def compute_size_breakdown(artifact: Artifact) -> dict[str, int]:
    """Partition the uncompressed bytes of `artifact` by category, largest first."""
    sizes: Counter[str] = Counter()
    for binary in artifact.binaries:
        if library_families.is_bundled(binary) and artifact.kind != ArtifactKind.BINARY:
            sizes["bundled libraries"] += binary.size
            continue
        sizes.update(
            {gpu_code.SIZE_CATEGORY_PREFIX + code.gpu_arch: code.size for code in binary.gpu_code}
        )
        sizes["CPU code and data"] += binary.size - sum(code.size for code in binary.gpu_code)
    sizes["other files"] = sum(member.size for member in artifact.members) - sizes.total()
    return {category: size for category, size in sizes.most_common() if size}
