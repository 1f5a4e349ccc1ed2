"""Run nvcc's subcommands for one source file, each as a job in the pool.

GPU architectures therefore compile in parallel regardless of `--threads`, the hashed text is the
compiled text, and each architecture's device code is cached separately. Adding an architecture
compiles only that one, and identical PTX is assembled once even if the surrounding headers differ.
"""

import os
import re
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from subprocess import CompletedProcess

from manybuild.compile.args import nvcc
from manybuild.compile.cache import trace_coverage
from manybuild.compile.cache.key import PreprocessResult, compute_key, summarize_text
from manybuild.compile.cache.object_cache import CompileOutcome, ObjectCache
from manybuild.compile.errors import UncacheableError
from manybuild.compile.invocation import Invocation
from manybuild.compile.launcher import run_traced
from manybuild.compile.runner import CompileRunner, CompileTask, ProcessResult
from manybuild.compile.trace import Trace, merge_traces
from manybuild.util import process_scope
from manybuild.util.files import hash_file, hash_value

_ENV_ASSIGNMENT = re.compile(r"(\w+)=(.*)")
_DEVICE_STEP = re.compile(r'(?:"\$CICC_PATH/)?(cicc|ptxas)"? .*?-arch[ =](\w+)')
_PATH_DIRECTIVE_PREFIX = rb'\n(?:#(?:line)? \d+|\s*\.file\s+\d+) "'
_INTERMEDIATES_NAME = "/manybuild/nvcc"


class NvccPipeline:
    def __init__(
        self,
        invocation: Invocation,
        base_command: Sequence[str],
        task: CompileTask,
        runner: CompileRunner,
        object_cache: ObjectCache,
        intermediates_directory: Path,
    ) -> None:
        self._invocation, self._base_command, self._task = invocation, base_command, task
        self._runner, self._object_cache = runner, object_cache
        self._directory = intermediates_directory
        self._prefix_map = invocation.prefix_map.add_entry(
            str(self._directory), _INTERMEDIATES_NAME
        )
        self._steps: list[str] = []
        self._preprocessor_results: list[ProcessResult] = []
        self._text_digests: dict[Path, str] = {}

    def run_preprocessor(self) -> PreprocessResult:
        """Run every preprocessor pass: one for the host and one for each GPU architecture.

        `nvcc --dryrun` lists them all, whereas `nvcc -E` shows only one device pass.
        """
        invocation, reports = self._invocation, [self._plan_steps()]
        passes = [step for step in self._steps if " -E " in step]
        if not passes or any(len(self._get_files(step)) != 1 for step in passes):
            raise UncacheableError("nvcc --dryrun lists unknown preprocessor steps")
        self._steps = [step for step in self._steps if step not in passes]
        run_pass = partial(self._runner.run_preprocessor, task=self._task)
        with process_scope.create_scoped_pool(len(passes)) as pool:
            for execution in pool.map(run_pass, map(_format_shell_command, passes)):
                if status := execution.result.returncode:
                    raise UncacheableError(f"the preprocessor exited with status {status}")
                self._preprocessor_results.append(execution.result)
                reports.append(execution.trace_report)
        paths = (self._get_files(step)[0] for step in passes)
        texts = {path: summarize_text(path.read_bytes(), invocation) for path in paths}
        self._text_digests = {path: text.digest for path, text in texts.items()}
        trace = merge_traces(map(self._parse_inputs, reports))
        return compute_key(invocation, list(texts.values()), trace)

    def _plan_steps(self) -> bytes:
        """Read the steps and their environment from `nvcc --dryrun`. Return the tracer's report."""
        call, task = self._invocation.call, self._task
        keep_options = ["--keep", "--keep-dir", str(self._directory)]
        keep_options += ["-Xcompiler", f"-ffile-prefix-map={self._directory}={_INTERMEDIATES_NAME}"]
        source_name_options = nvcc.get_source_name_options(self._invocation.source_name)
        command = [
            *self._base_command,
            "--dryrun",
            *call.preprocessor_arguments,
            *source_name_options,
            *keep_options,
        ]
        execution = run_traced([*command, "-o", call.output], task.cwd, task.env)
        dry_run_result, report = execution.result, execution.trace_report
        if dry_run_result.returncode:
            raise UncacheableError(f"nvcc --dryrun exited with status {dry_run_result.returncode}")
        env, warnings = dict(task.env), []
        for line in dry_run_result.stderr.splitlines(keepends=True):
            step = os.fsdecode(line).removeprefix("#$ ").rstrip("\n")
            if not line.startswith(b"#$ "):
                warnings.append(line)
            elif assignment := _ENV_ASSIGNMENT.fullmatch(step):
                env[assignment[1]] = assignment[2]
            elif step.startswith("-"):
                raise UncacheableError(f"nvcc runs a step in its own process: {step}")
            elif not step.startswith("rm "):
                self._steps.append(step)
        task.env = env
        self._preprocessor_results.append(CompletedProcess(command, 0, b"", b"".join(warnings)))
        return report

    def _get_files(self, step: str) -> list[Path]:
        names = re.findall(rf'{re.escape(str(self._directory))}/([^"=]*\.[^"]*)"', step)
        return [self._directory / name for name in dict.fromkeys(names)]

    def _parse_inputs(self, report: bytes) -> Trace:
        """Return the accesses in `report`, except for those of outputs and intermediate files."""
        invocation, prefix = self._invocation, str(self._directory)
        trace = {
            path: access
            for path, access in invocation.parse_trace(report).items()
            if not path.startswith(prefix)
        }
        return trace_coverage.remove_outputs(invocation, trace, [invocation.call.output])

    def run_compiler(self, preprocessed: PreprocessResult) -> CompileOutcome:
        """Run the remaining steps concurrently, and merge their outcomes.

        A device step waits for the steps that produce its inputs. Any other step waits for all
        earlier steps.
        """
        futures: list[Future[CompileOutcome | None]] = []
        producers: dict[Path, Future[CompileOutcome | None]] = {}
        with process_scope.create_scoped_pool(len(self._steps)) as pool:
            for step in self._steps:
                files = self._get_files(step)
                outputs = [f for f in files if f not in producers and f not in self._text_digests]
                input_futures = [producers[file] for file in files if file in producers]
                dependencies = input_futures if _DEVICE_STEP.match(step) else list(futures)
                futures.append(
                    pool.submit(self._run_step, step, outputs, dependencies, preprocessed)
                )
                producers |= dict.fromkeys(outputs, futures[-1])
        outcomes = []
        for outcome in filter(None, (future.result() for future in futures)):
            outcomes.append(outcome)
            if outcome.result.returncode:  # The other architectures would repeat the error.
                break
        results = [*self._preprocessor_results, *(outcome.result for outcome in outcomes)]
        stdout, stderr = zip(*((r.stdout, r.stderr) for r in results), strict=True)
        return CompileOutcome(
            CompletedProcess([], results[-1].returncode, b"".join(stdout), b"".join(stderr)),
            [lookups for outcome in outcomes for lookups in outcome.lookups],
            next(filter(None, (outcome.uncached_reason for outcome in outcomes)), ""),
            embeds_directory=any(outcome.embeds_directory for outcome in outcomes),
            differs_from_cache=any(outcome.differs_from_cache for outcome in outcomes),
        )

    def _run_step(
        self,
        step: str,
        outputs: list[Path],
        dependencies: list[Future[CompileOutcome | None]],
        preprocessed: PreprocessResult,
    ) -> CompileOutcome | None:
        """Run `step` or restore it from the cache. Return None if one of `dependencies` failed."""
        if not all(
            (outcome := future.result()) and not outcome.result.returncode
            for future in dependencies
        ):
            return None
        inputs = [file for file in self._get_files(step) if file not in outputs]
        execute = partial(self._execute_step, step, inputs, outputs, preprocessed.trace)
        if not _DEVICE_STEP.match(step):
            return execute()
        command = self._prefix_map.map_argument(step)
        input_digests = [self._text_digests.get(file) or hash_file(file) for file in inputs]
        key = hash_value(ascii((self._invocation.tools_digest, command, input_digests)))
        with self._object_cache.single_flight.register_caller(key) as wait_for_first:
            wait_for_first()
            return self._object_cache.get_or_compile(self._invocation, key, outputs, execute)

    def _execute_step(
        self, step: str, inputs: list[Path], outputs: list[Path], baseline: Trace
    ) -> CompileOutcome:
        device_match = _DEVICE_STEP.match(step)
        name = (
            " ".join(device_match.groups())
            if device_match
            else os.path.basename(step.split()[0]).strip('"')
        )
        size = sum(file.stat().st_size for file in inputs)
        execution = self._runner.run_command(
            _format_shell_command(step), self._task, step=name, input_size=size
        )
        result, report = execution.result, execution.trace_report
        # cicc has no -ffile-prefix-map.
        for file in outputs if device_match and not result.returncode else ():
            if file.suffix in (".ptx", ".c", ".gpu") and file.exists():
                text = b"\n" + file.read_bytes()
                file.write_bytes(
                    self._prefix_map.map_text(
                        text, prefix_pattern=_PATH_DIRECTIVE_PREFIX, marked=False
                    )[1:]
                )
        try:
            lookups = trace_coverage.get_additional_lookups(
                self._invocation, self._parse_inputs(report), baseline, repeats_preprocessing=False
            )
        except UncacheableError as error:
            return CompileOutcome(result, uncached_reason=str(error))
        return CompileOutcome(result, [lookups])


def _format_shell_command(step: str) -> list[str]:
    """Return a command that runs `step` in the shell, as nvcc does."""
    return ["/bin/sh", "-c", f"exec {step}"]
