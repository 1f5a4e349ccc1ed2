"""The kinds of files that manybuild creates and inspects."""

from enum import StrEnum


class ArtifactKind(StrEnum):
    """Each value except `BINARY` is also a value of `package.outputs`."""

    WHEEL = "wheel"
    CONDA = "conda"
    ARCHIVE = "archive"
    SDIST = "sdist"
    BINARY = "binary"  # A single executable or library, outside any package.

    @staticmethod
    def from_extension(file_name: str) -> ArtifactKind:
        """Return the kind that the extension of `file_name` identifies, or else `ARCHIVE`."""
        if file_name.endswith(".whl"):
            return ArtifactKind.WHEEL
        return ArtifactKind.CONDA if file_name.endswith(".conda") else ArtifactKind.ARCHIVE
