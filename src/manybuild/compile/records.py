"""Profile data for each compile: its resource usage and the cause of its cache miss."""

import os
import re

from msgspec import Struct, field, structs

from manybuild.compile.cache.key import PreprocessResult
from manybuild.compile.invocation import Invocation


class StepSpan(Struct, frozen=True, kw_only=True):
    """The timing and peak memory of one process."""

    step: str  # The nvcc step, such as "ptxas sm_90".
    start_time: float = field(name="started")  # time.monotonic()
    seconds: float
    cpu_seconds: float = field(name="cpu")
    peak_bytes: int = field(name="peak")  # 0 if the process exited before the first sample.


class CompileRecord(Struct, frozen=True, kw_only=True):
    variant: str
    source: str  # For a link, its output.
    spans: list[StepSpan]
    object_size: int
    # The variant that had compiled this source already.
    compared_variant: str = field(name="unlike", default="")
    miss_cause: str = field(name="cause", default="")
    uncached_reason: str = ""

    @property
    def cpu_seconds(self) -> float:
        return sum(span.cpu_seconds for span in self.spans)

    @property
    def peak_bytes(self) -> int:
        return max(span.peak_bytes for span in self.spans)

    def shift_start_times(self, seconds: float) -> CompileRecord:
        """Return a copy with `seconds` added to each start time, for another host's clock."""
        spans = [structs.replace(span, start_time=span.start_time + seconds) for span in self.spans]
        return structs.replace(self, spans=spans)


class _CompileSummary(Struct, frozen=True, kw_only=True):
    """The data that `CacheMissAnalyzer` retains for one compile."""

    variant: str
    invocation: Invocation
    file_digests: dict[str, str]  # By `Invocation.get_object_path`.
    full_key_reason: str
    embeds_directory: bool


class CacheMissAnalyzer:
    """An index of the first compile of each source, by compiler and by options."""

    def __init__(self) -> None:
        self._first_compiles: dict[tuple[str, ...], _CompileSummary] = {}

    def explain_cache_miss(
        self, invocation: Invocation, preprocessed: PreprocessResult, *, embeds_directory: bool
    ) -> tuple[str, str]:
        """Return the other variant with the most similar compile, and why its object did not match.

        Both are "" if no other variant compiled the source. Comparing with the overall first
        compile would be misleading: a flag unique to that variant would mask the difference among
        the others.
        """
        digests = dict.fromkeys(preprocessed.included_files, "") | preprocessed.file_digests
        current = _CompileSummary(
            variant=invocation.variant.directory.name,
            invocation=invocation,
            file_digests={
                invocation.get_object_path(path): digest for path, digest in digests.items()
            },
            full_key_reason=preprocessed.full_key_reason,
            embeds_directory=embeds_directory,
        )
        lookup_key = (
            invocation.source_name,
            invocation.compiler.identity,
            ascii(invocation.call.options),
        )
        first_compiles = [
            self._first_compiles.setdefault(key_prefix, current)
            for key_prefix in (lookup_key, lookup_key[:2], lookup_key[:1])
        ]
        other_compiles = (other for other in first_compiles if other.variant != current.variant)
        return next(
            ((other.variant, _describe_difference(other, current)) for other in other_compiles),
            ("", ""),
        )


def _describe_difference(first: _CompileSummary, second: _CompileSummary) -> str:
    """Return the compiler, flag or header that differs between two compiles of one source."""
    first_invocation, second_invocation = first.invocation, second.invocation
    if first_invocation.compiler.identity != second_invocation.compiler.identity:
        return "another compiler"
    if options := _format_difference(first_invocation.call.options, second_invocation.call.options):
        return f"the options {options}"
    if variables := set(first_invocation.keyed_variables) ^ set(second_invocation.keyed_variables):
        return f"the environment variable {min(variables).partition('=')[0]}"
    for name, content_digest in second.file_digests.items():
        if name not in first.file_digests:
            return f"the header {re.sub(r'.*/(include|site-packages)/', '', name)}"
        if first.file_digests[name] != content_digest:
            return f"the content of {os.path.basename(name)}"
    if second.embeds_directory:
        option = second_invocation.call.path_embedding_option
        return f"the build directory's path in the object {option}".strip()
    if macros := _format_difference(first_invocation.call.macros, second_invocation.call.macros):
        reason = f", with {second.full_key_reason}" if second.full_key_reason else ""
        return f"the macros {macros}{reason}"
    return "the macros of a header"


def _format_difference(first: list[str], second: list[str]) -> str:
    return " ".join(sorted(set(first) ^ set(second))[:6])
