"""Preprocess and compile with gcc, clang or hipcc, whose driver runs as one job."""

from collections.abc import Sequence

from manybuild.compile.args import gcc, hip
from manybuild.compile.cache import trace_coverage
from manybuild.compile.cache.key import PreprocessResult, compute_key, summarize_text
from manybuild.compile.cache.object_cache import CompileOutcome
from manybuild.compile.errors import UncacheableError
from manybuild.compile.invocation import Invocation
from manybuild.compile.runner import CompileRunner, CompileTask
from manybuild.compile.trace import merge_traces
from manybuild.util.files import hash_value


class SingleStepDriver:
    def __init__(
        self,
        invocation: Invocation,
        base_command: Sequence[str],
        arguments: Sequence[str],
        task: CompileTask,
        runner: CompileRunner,
    ) -> None:
        self._invocation, self._base_command, self._arguments = invocation, base_command, arguments
        self._task, self._runner = task, runner
        self._dialect = hip if invocation.compiler.kind == "hip" else gcc

    def run_preprocessor(self) -> PreprocessResult:
        invocation, texts, traces = self._invocation, [], []
        for command in self._dialect.get_preprocessor_commands(
            self._base_command, invocation.call, invocation.compiler
        ):
            execution = self._runner.run_preprocessor(command, self._task)
            result, report = execution.result, execution.trace_report
            if result.returncode:
                raise UncacheableError(f"the preprocessor exited with status {result.returncode}")
            traces.append(trace_coverage.remove_outputs(invocation, invocation.parse_trace(report)))
            texts.append(summarize_text(result.stdout, invocation))
        return compute_key(invocation, texts, merge_traces(traces))

    def run_compiler(self, preprocessed: PreprocessResult) -> CompileOutcome:
        invocation, call = self._invocation, self._invocation.call
        seed = hash_value([text.digest for text in preprocessed.texts])[:16]
        seed_options = self._dialect.get_seed_options(call, invocation.compiler, seed)
        size = max(text.size for text in preprocessed.texts)
        command = [*self._base_command, *self._arguments, *seed_options]
        execution = self._runner.run_command(command, self._task, input_size=size)
        result, report = execution.result, execution.trace_report
        try:
            outputs = [call.output, call.get_depfile()] if call.writes_depfile else [call.output]
            trace = trace_coverage.remove_outputs(
                invocation, invocation.parse_trace(report), outputs
            )
            lookups = trace_coverage.get_additional_lookups(
                invocation, trace, preprocessed.trace, repeats_preprocessing=True
            )
        except UncacheableError as error:
            return CompileOutcome(result, uncached_reason=str(error))
        return CompileOutcome(result, [lookups])
