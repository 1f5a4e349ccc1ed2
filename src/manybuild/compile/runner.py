"""Run a variant's compilers and linkers in the job pool, retrying after an OOM kill."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import CompletedProcess

from msgspec import Struct

from manybuild.compile.args.command import ThreadOptions
from manybuild.compile.history import CostHistory, TaskCost, estimate_cost
from manybuild.compile.job_pool import Job, JobPool
from manybuild.compile.launcher import ExecutionResult, run_traced, start_command
from manybuild.compile.memory_monitor import MemoryMonitor
from manybuild.compile.records import StepSpan
from manybuild.util import process, process_scope
from manybuild.util.variant_log import VariantLog

ProcessResult = CompletedProcess[bytes]

# The messages with which the gcc, clang and nvcc drivers report that a subprocess was killed.
_KILLED_MESSAGE = re.compile(
    rb"Killed signal terminated program|Killed \(program|unable to execute command: Killed"
    rb"|died due to signal 9|terminated with signal 9|^Killed$",
    re.MULTILINE,
)


class CompileTask(Struct, kw_only=True):
    """One compiler call from the build, which may run several processes."""

    title: str  # The source file, or else the output file.
    history_key: object  # Stable across runs of the project.
    cwd: str
    env: Mapping[str, str]
    spans: list[StepSpan] = []
    was_killed: bool = False  # Whether a process was killed externally and retried.


class CompileRunner:
    def __init__(
        self,
        pool: JobPool,
        memory_monitor: MemoryMonitor,
        history: CostHistory,
        *,
        rank: int,
        job_count: int,
        log: VariantLog,
    ) -> None:
        self._pool, self._memory_monitor, self._history = pool, memory_monitor, history
        self._rank, self._job_count, self._log = rank, job_count, log
        # Without a per-variant limit, all calls queue in the shared pool, by priority.
        self._variant_pool = JobPool(job_count if job_count < pool.size else 1 << 30)

    @contextmanager
    def _acquire_job(
        self, *priority: float, memory_bytes: float = 0, core_count: int = 1
    ) -> Iterator[Job]:
        """Acquire a job slot, prioritizing variants with a lower `rank`.

        Those variants can then be packaged while later variants compile.
        """
        with ExitStack() as exit_stack:
            with process_scope.mark_waiting():
                variant_job = exit_stack.enter_context(
                    self._variant_pool.acquire_slot(*priority, core_count=core_count)
                )
                pool_slot = self._pool.acquire_slot(
                    self._rank,
                    *priority,
                    memory_bytes=memory_bytes,
                    core_count=variant_job.core_count,
                )
                job = exit_stack.enter_context(pool_slot)
            with process_scope.mark_working():
                yield job

    def run_preprocessor(self, command: Sequence[str], task: CompileTask) -> ExecutionResult:
        with self._acquire_job():
            return run_traced(command, task.cwd, task.env)

    def run_command(
        self,
        command: Sequence[str],
        task: CompileTask,
        *,
        step: str = "",
        input_size: int = 0,
        thread_options: ThreadOptions | None = None,
        is_traced: bool = True,
    ) -> ExecutionResult:
        """Run `command`, retrying until it exits normally or is killed while running exclusively.

        `thread_options` returns the arguments that make the command use a given number of cores.
        """
        history_key = (task.history_key, step)
        expected_cost = self._history.get_cost(history_key) or estimate_cost(input_size)
        memory_bytes, is_exclusive = expected_cost.memory_bytes, False
        core_count = self._job_count if thread_options else 1
        while True:
            with self._acquire_job(
                -expected_cost.cpu_seconds, memory_bytes=memory_bytes, core_count=core_count
            ) as job:
                extra_args = thread_options(job.core_count) if thread_options else []
                execution, span, was_preempted = self._run_once(
                    [*command, *extra_args], task, step, job, is_traced
                )
            result, status = execution.result, execution.result.returncode
            was_killed = status in (-9, 128 + 9) or (
                status and _KILLED_MESSAGE.search(result.stderr)
            )
            if not was_killed or is_exclusive or process.is_stopping():
                break
            core_count = 1
            if was_preempted:  # The job requires more memory than its usage when it was killed.
                memory_bytes = 1.5 * job.memory_bytes
                self._log.write_line(
                    f"manybuild: {task.title}: requeued until more memory is available"
                )
            else:
                memory_bytes, is_exclusive = self._pool.memory_budget, True
                self._log.write_line(
                    f"manybuild: {task.title}: killed externally; retrying with no other jobs"
                )
        if was_killed or status < 0:
            signal_number = 9 if was_killed else -status
            self._log.write_line(
                f"manybuild: {task.title}: the compiler was killed by signal {signal_number}"
            )
        elif not status:
            self._history.record_cost(history_key, TaskCost(span.peak_bytes, span.cpu_seconds))
            task.spans.append(span)
            task.was_killed |= is_exclusive
        return execution

    def _run_once(
        self, command: list[str], task: CompileTask, step: str, job: Job, is_traced: bool
    ) -> tuple[ExecutionResult, StepSpan, bool]:
        with (
            start_command(command, task.cwd, task.env, is_traced=is_traced) as child,
            self._memory_monitor.monitor_session(child.pid, job) as monitored_process,
        ):
            execution = child.wait_for_result()
        span = StepSpan(
            step=step,
            start_time=monitored_process.start_time,
            seconds=time.monotonic() - monitored_process.start_time,
            cpu_seconds=execution.cpu_seconds,
            peak_bytes=monitored_process.peak_bytes,
        )
        return execution, span, monitored_process.was_preempted
