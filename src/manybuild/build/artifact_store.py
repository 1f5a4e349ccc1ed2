"""A remote store of artifacts, keyed by the hash of their inputs.

`files/SHA256` is an artifact, and `variants/KEY` lists the manifests of one variant's artifacts.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from manybuild.artifacts.manifest import Manifest
from manybuild.build.output_directory import OutputDirectory
from manybuild.build.session import BuildSession
from manybuild.cache.remote_storage import RemoteStorage
from manybuild.plan.recipe import Recipe
from manybuild.util.files import hash_file


def _is_host_independent(recipe: Recipe) -> bool:
    """Return whether the identity of `recipe` determines its artifacts on any host.

    A build with the host's toolchain also uses libraries that the identity does not cover.
    """
    toolchain = recipe.toolchain
    uses_host_tools = toolchain.source == "system" or recipe.uses_toolchain_file
    return bool(toolchain.image) or not (
        uses_host_tools or (recipe.torch and recipe.torch.installed)
    )


class ArtifactStore:
    def __init__(
        self, remote: RemoteStorage, session: BuildSession, output: OutputDirectory
    ) -> None:
        self._remote, self._session, self._output = remote, session, output

    def _get_entry_key(self, recipe: Recipe) -> str:
        # The backend's dynamic requirements are unknown before a build. The manifests record them.
        return f"variants/{self._session.compute_identity(recipe, [])}"

    def _create_temp_directory(self) -> tempfile.TemporaryDirectory[str]:
        (directory := self._session.stash_directory).mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=directory)

    def _read_manifests(self, recipe: Recipe) -> list[Manifest]:
        with suppress(msgspec.DecodeError):
            entry = self._remote.read_bytes(self._get_entry_key(recipe)) or b""
            return msgspec.json.decode(entry, type=list[Manifest])
        return []

    def download_artifacts(
        self, recipe: Recipe, is_current: Callable[[Manifest], bool]
    ) -> Manifest | None:
        """Download the artifacts of `recipe`, and return the manifest of the first artifact.

        Return None unless every artifact exists, matches its SHA-256 and satisfies `is_current`.
        """
        manifests = self._read_manifests(recipe) if _is_host_independent(recipe) else []
        names = [manifest.artifact.file for manifest in manifests]
        if not manifests or not all(
            Path(name).name == name
            and sorted(manifest.sibling_files) == sorted(names)
            and is_current(manifest)
            for name, manifest in zip(names, manifests, strict=True)
        ):
            return None
        with self._create_temp_directory() as directory:
            manifests_by_path = {
                Path(directory, manifest.artifact.file): manifest for manifest in manifests
            }
            for path, manifest in manifests_by_path.items():
                sha256, size = manifest.artifact.sha256, manifest.artifact.size
                if not self._remote.download_file(f"files/{sha256}", path, size):
                    return None
                if hash_file(path) != sha256:
                    self._remote.mark_corrupted(f"files/{sha256}")
                    return None
            self._output.import_artifacts(manifests_by_path)
        return manifests[0]

    def upload_artifacts(self, recipe: Recipe, manifests: list[Manifest]) -> None:
        """Upload the artifacts of `manifests`, then the entry of `recipe` that lists them."""
        if not self._remote.writable or not _is_host_independent(recipe):
            return
        for artifact in (manifest.artifact for manifest in manifests):
            if not self._remote.has_entry(f"files/{artifact.sha256}", artifact.size):
                self._remote.upload_file(
                    self._output.path / artifact.file, f"files/{artifact.sha256}"
                )
        if self._read_manifests(recipe) != manifests:
            with self._create_temp_directory() as directory:
                (entry_file := Path(directory, "entry")).write_bytes(msgspec.json.encode(manifests))
                self._remote.upload_file(entry_file, self._get_entry_key(recipe))
