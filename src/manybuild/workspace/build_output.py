"""The result that a backend returns."""

from pathlib import Path

from msgspec import Struct

# The prefix that builds are configured for. They install into a copy of it inside the variant
# directory, so compiled-in paths are the same on every host.
INSTALL_PREFIX = "/opt/manybuild-prefix"


class BuildOutput(Struct, frozen=True):
    path: Path  # A wheel, or the directory that the project was installed into.
    # Set for a directory, if the build system declares the name and version.
    name: str | None = None
    version: str | None = None

    @property
    def is_wheel(self) -> bool:
        return self.path.suffix == ".whl"
