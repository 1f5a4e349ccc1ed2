"""Produce the object file of one compiler call: by direct mode, preprocessor mode or compiling."""

from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from msgspec import structs

from manybuild.compile.args import gcc
from manybuild.compile.cache.direct_mode import DirectModeCache
from manybuild.compile.cache.key import PreprocessResult
from manybuild.compile.cache.object_cache import CompileOutcome, ObjectCache
from manybuild.compile.cache.path_lookups import PathLookups
from manybuild.compile.invocation import Invocation


class CompileDriver(Protocol):
    def run_preprocessor(self) -> PreprocessResult: ...
    def run_compiler(self, preprocessed: PreprocessResult) -> CompileOutcome: ...


class CachedCompile:
    def __init__(
        self,
        invocation: Invocation,
        driver: CompileDriver,
        direct_mode: DirectModeCache,
        object_cache: ObjectCache,
    ) -> None:
        self._invocation, self._driver = invocation, driver
        self._direct_mode, self._object_cache = direct_mode, object_cache
        self._output_path = Path(invocation.cwd, invocation.call.output)
        self.preprocessed: PreprocessResult | None = None  # None if the preprocessor was skipped.
        self.lookups: PathLookups | None = None  # The preprocessor's, also if it was skipped.

    def produce_object(self) -> CompileOutcome:
        """Fetch the object file from the cache, or compile it.

        Raise `UncacheableError`, before the compiler runs, if the call has no cache key.
        """
        invocation, call = self._invocation, self._invocation.call
        if call.is_precompiled_header:
            return self._precompile_header()
        with ExitStack() as registration:
            with self._direct_mode.acquire_manifest_paths(invocation) as manifest_paths:
                manifest = self._direct_mode.find_manifest(invocation, manifest_paths)
                if not manifest:
                    manifest = self._direct_mode.store_manifest(
                        invocation, self._preprocess_once(), manifest_paths
                    )
                key, self.lookups = manifest.key, manifest.lookups
                # Register before releasing the calls blocked on the manifest, so that this call is
                # first.
                wait_for_first = registration.enter_context(
                    self._object_cache.single_flight.register_caller(key)
                )
            if not call.path_embedding_option:
                wait_for_first()
            outcome = self._object_cache.get_or_compile(
                invocation, key, [self._output_path], lambda: self._compile_for_key(key)
            )
        for lookups in (manifest.lookups, *outcome.lookups):
            invocation.variant.report_lookups(lookups)
        compiler_wrote_depfile = not outcome.is_hit and invocation.compiler.kind != "nvcc"
        if call.writes_depfile and not compiler_wrote_depfile and not outcome.result.returncode:
            included_files = map(invocation.variant.prefix_map.decode_path, manifest.included_files)
            gcc.write_depfile(call, dict.fromkeys([call.source, *included_files]), invocation.cwd)
        return outcome

    def _preprocess_once(self) -> PreprocessResult:
        self.preprocessed = self.preprocessed or self._driver.run_preprocessor()
        return self.preprocessed

    def _compile_for_key(self, key: str) -> CompileOutcome:
        """Compile the source, and mark the outcome uncacheable if its key differs from `key`.

        A manifest is only used for lookups. A stored object has the key of its preprocessed text.
        """
        preprocessed = self._preprocess_once()
        outcome = self._driver.run_compiler(preprocessed)
        if preprocessed.key != key:
            return structs.replace(outcome, uncached_reason="an input changed during the compile")
        return outcome

    def _precompile_header(self) -> CompileOutcome:
        """Compile the header, and use its key as its content hash in the keys of dependent sources.

        The content differs between runs, so its real hash would never give a cache hit.
        """
        preprocessed = self._preprocess_once()
        self.lookups = preprocessed.lookups
        outcome = self._driver.run_compiler(preprocessed)
        if not outcome.result.returncode and not outcome.uncached_reason:
            self._invocation.variant.file_hashes.set_digest(
                str(self._output_path), preprocessed.key
            )
        return structs.replace(outcome, uncached_reason="a precompiled header is never stored")
