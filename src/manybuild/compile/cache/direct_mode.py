"""Find an object's cache key without preprocessing, like ccache's direct mode.

A manifest stores the key from preprocessing, and every path lookup of the preprocessor. A call with
the same options and macros, whose lookups would have the same results, gets the same key. Manifests
are never sent to a remote cache.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from manybuild.compile.args.command import is_probe
from manybuild.compile.cache.entry_format import decode_entry, encode_entry
from manybuild.compile.cache.key import PreprocessResult
from manybuild.compile.cache.path_lookups import PathLookups
from manybuild.compile.cache.single_flight import SingleFlight
from manybuild.compile.invocation import Invocation
from manybuild.util.files import hash_value, write_atomic

# With these, the result depends on include directories in which nothing was looked up.
_INCLUDE_PATH_OPTIONS = {"-nostdinc", "-Wmissing-include-dirs", "-Werror=missing-include-dirs"}


class Manifest(Struct, frozen=True, array_like=True):
    key: str
    included_files: list[str]  # Encoded by `PrefixMap.encode_path`.
    lookups: PathLookups


class DirectModeCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._single_flight = SingleFlight()

    @contextmanager
    def acquire_manifest_paths(self, invocation: Invocation) -> Iterator[list[Path]]:
        """Yield `invocation`'s manifest paths after the first equivalent call exits this block.

        The first path is specific to the call's include path. The second is shared by all include
        paths.
        """
        call, prefix_map = invocation.call, invocation.variant.prefix_map
        if (
            invocation.variant.secrets  # The preprocessed text must be scanned for secrets.
            or call.is_precompiled_header
            or is_probe([call.source], invocation.cwd)
            or not _INCLUDE_PATH_OPTIONS.isdisjoint(call.options)
        ):
            yield []
            return
        source = (invocation.variant.directory.parent.name, prefix_map.encode_path(call.source))
        forced_includes = [(o, prefix_map.encode_path(path)) for o, path in call.forced_includes]
        directories = [(o, prefix_map.encode_path(path)) for o, path in call.include_directories]
        mapped_names = [name for _, name in prefix_map.entries]
        general_key = hash_value(
            ascii((invocation.options_digest, source, call.macros, forced_includes, mapped_names))
        )
        keys = (hash_value((general_key, ascii(directories))), general_key)
        with self._single_flight.register_caller(general_key) as wait_for_first:
            wait_for_first()
            yield [self._directory / name[:2] / name[2:] for name in keys]

    def find_manifest(self, invocation: Invocation, paths: list[Path]) -> Manifest | None:
        """Return a manifest at one of `paths` whose lookups match `invocation`."""
        previous_content = None  # Both paths often hold the same manifest.
        for path in paths:
            with suppress(OSError):
                if (content := path.read_bytes()) == previous_content:
                    continue
                previous_content, manifest = content, decode_entry(content, Manifest)
                if manifest and invocation.lookup_context.has_same_results(manifest.lookups):
                    os.utime(path)  # For eviction.
                    return manifest
        return None

    def store_manifest(
        self, invocation: Invocation, preprocessed: PreprocessResult, paths: list[Path]
    ) -> Manifest:
        """Return the manifest of `preprocessed`, and write it to `paths` if it can be reused."""
        included_files = map(invocation.variant.prefix_map.encode_path, preprocessed.included_files)
        manifest = Manifest(preprocessed.key, list(included_files), preprocessed.lookups)
        if paths and not any(text.contains_time for text in preprocessed.texts):
            with suppress(UnicodeError):  # A path need not be UTF-8.
                content = encode_entry(manifest)
                for path in paths:
                    write_atomic(path, content)
        return manifest
