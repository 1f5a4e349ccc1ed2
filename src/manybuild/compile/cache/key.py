"""An object's cache key: a hash of the options, preprocessed text and input files.

Macros and include directories affect the key only if they change the preprocessed text, which lets
variants share objects. If the text does not determine the object, the key includes them too.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from manybuild.compile import tracer
from manybuild.compile.cache import pragmas
from manybuild.compile.cache.file_hashes import TIME_MACRO, FileHash
from manybuild.compile.cache.path_lookups import PathLookups
from manybuild.compile.cache.trace_coverage import find_source_paths
from manybuild.compile.errors import UncacheableError
from manybuild.compile.invocation import Invocation
from manybuild.compile.trace import Trace
from manybuild.util.files import hash_value

_LINE_MARKER_PATH = re.compile(rb'\n# 1 "([^<\n][^\n]*)"')
_LINE_MARKER_PREFIX = rb'\n#(?: \d+|pragma GCC pch_preprocess) "'
# What __DATE__, __TIME__ and __TIMESTAMP__ expand to.
_TIME_LITERAL = re.compile(rb'"(?:\w{3} [ \d]\d \d{4}|(?:\w{3} \w{3} [ \d]\d )?\d\d:\d\d:\d\d)')
_MACRO_DEBUG_OPTIONS = {"-g3", "-ggdb3", "-fdebug-macro"}


class PreprocessedText(Struct, frozen=True, kw_only=True):
    """The summary of one preprocessor pass."""

    digest: str
    size: int
    included_files: list[str]  # Paths as the compiler printed them.
    contains_time: bool
    unsafe_pragma: str


class PreprocessResult(Struct, frozen=True, kw_only=True):
    """The result of all preprocessor passes of one call."""

    key: str
    texts: Sequence[PreprocessedText]
    trace: Trace
    lookups: PathLookups
    file_digests: dict[str, str]  # Hashes of the files whose content is in the key, by path.
    full_key_reason: str  # Why the key covers macros and the include path too, or "".

    @property
    def included_files(self) -> list[str]:
        return list(dict.fromkeys(path for text in self.texts for path in text.included_files))


def summarize_text(text: bytes, invocation: Invocation) -> PreprocessedText:
    arguments = os.fsencode(" ".join(invocation.call.preprocessor_arguments))
    if invocation.contains_secret(text) or invocation.contains_secret(arguments):
        raise UncacheableError("the source or the command line contains a value of build.secrets")
    text = b"\n" + text
    if invocation.variant.secrets and b"\n#pragma GCC pch_preprocess" in text:
        raise UncacheableError("a precompiled header cannot be searched for build.secrets")
    # The name that ends with two slashes is the working directory.
    names = (name for name in dict.fromkeys(_LINE_MARKER_PATH.findall(text)) if name[-2:] != b"//")
    # nvcc compiles the preprocessed text itself, so no macro remains for a pragma to expand.
    is_compiled_again = invocation.compiler.kind != "nvcc"
    return PreprocessedText(
        digest=hashlib.sha256(
            invocation.prefix_map.map_text(text, prefix_pattern=_LINE_MARKER_PREFIX)
        ).hexdigest(),
        size=len(text),
        included_files=[os.fsdecode(codecs.escape_decode(name)[0]) for name in names],
        contains_time=bool(_TIME_LITERAL.search(text)),
        unsafe_pragma=pragmas.find_unsafe_pragma(text) if is_compiled_again else "",
    )


def compute_key(
    invocation: Invocation, texts: Sequence[PreprocessedText], trace: Trace
) -> PreprocessResult:
    """Compute the cache key from `texts` and the `trace` of the passes that produced them."""
    call = invocation.call
    lookups = invocation.lookup_context.record_lookups(trace, trace)
    file_hashes = _hash_inputs(invocation, trace)
    source_spellings = find_source_paths(invocation, trace)
    full_key_reason = _get_full_key_reason(invocation, texts)
    # Columns and checksums in debug information depend on the spacing that -E drops. A file
    # without tokens has neither, so a config.h counts only with the macros that are used.
    file_digests = {
        path: file_hash.digest
        for path, file_hash in file_hashes.items()
        if file_hash.has_tokens or full_key_reason or path in source_spellings
    }
    key_parts: list[object] = [invocation.options_digest, [text.digest for text in texts]]
    key_parts.append(list(file_digests.values()))
    if full_key_reason:
        _reject_time_macros(call.macros, file_hashes.values(), full_key_reason)
        encode_path = invocation.variant.prefix_map.encode_path
        # A file's existence can determine a macro's value without the file being read.
        existing_files = [encode_path(path) for path, access in trace.items() if access.is_file]
        key_parts += [call.macros, lookups.include_path_digest, existing_files]
    return PreprocessResult(
        key=hash_value(ascii(key_parts)),
        texts=texts,
        trace=trace,
        lookups=lookups,
        file_digests=file_digests,
        full_key_reason=full_key_reason,
    )


def _hash_inputs(invocation: Invocation, trace: Trace) -> dict[str, FileHash]:
    get_hash = invocation.variant.file_hashes.get_hash
    return {
        path: get_hash(invocation.lookup_context.make_absolute(path), access.version)
        for path, access in trace.items()
        if access.version and access.is_file and access.kinds & tracer.READ
    }


def _get_full_key_reason(invocation: Invocation, texts: Sequence[PreprocessedText]) -> str:
    """Return why the object may depend on a macro that is absent from `texts`, or ""."""
    call = invocation.call
    if call.is_precompiled_header:
        return "a precompiled header"
    reasons = [*(text.unsafe_pragma for text in texts), *_MACRO_DEBUG_OPTIONS & set(call.options)]
    return next(filter(None, reasons), "")


def _reject_time_macros(macros: list[str], file_hashes: Iterable[FileHash], reason: str) -> None:
    macro_match = TIME_MACRO.search(
        os.fsencode(" ".join(macro.partition("=")[2] for macro in macros))
    )
    if macro_match or any(file_hash.mentions_time for file_hash in file_hashes):
        raise UncacheableError(f"{reason} can hide a use of __DATE__ or __TIME__")
