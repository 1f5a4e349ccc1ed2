"""Start and supervise child processes, so that all of them can be terminated."""

import atexit
import itertools
import logging
import os
import selectors
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import IO, Any, Protocol, Self
lazy from concurrent.futures import ThreadPoolExecutor

from manybuild.errors import ManybuildError
from manybuild.util import descriptor_limit, process_scope, reaper
from manybuild.util.run_cache import open_run_cache
lazy from manybuild.util import redaction
lazy from manybuild.util.variant_log import VariantLog

_logger = logging.getLogger(__name__)

Command = Sequence[str | Path]

_PROCESS_TOKEN = os.urandom(6).hex()  # Unlike a PID, it is never reused.
_command_counter = itertools.count()
_active_cancellations: ContextVar[tuple[Cancellation, ...]] = ContextVar(
    "cancellations", default=()
)
_running_children: dict[int, _ChildRecord] = {}  # By session ID, for all runs.
_reaper_lock = threading.Lock()
# Popen opens up to five extra file descriptors while it spawns.
_spawn_slots = threading.Semaphore(8)


class ChildProcess(Protocol):
    """A child process that is a session leader."""

    pid: int

    def kill(self) -> None: ...
    def __enter__(self) -> object: ...
    def __exit__(self, exception_type: Any, exception: Any, traceback: Any, /) -> None: ...


class CommandError(ManybuildError):
    """A command exited with a nonzero status. Its output is in the details or in the log."""


class StopRequested(KeyboardInterrupt):
    """The run or the current variant is being stopped.

    It subclasses `KeyboardInterrupt`, so that error handlers do not catch it.
    """


class Cancellation:
    """A handle that cancels the work that is done while it is active.

    Activations nest: cancelling an outer activation also cancels the work in an inner activation,
    but not the reverse. One instance may be active in several threads, and cannot be reset after
    `cancel`.
    """

    def __init__(self) -> None:
        self._is_cancelled = False
        self._marker = f"<{os.urandom(6).hex()}>"

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Run the block, and the threads that inherit its context, as one cancellable run.

        The run starts with an empty run cache.
        """
        with open_run_cache(), self._make_current():
            yield self

    @contextmanager
    def _make_current(self) -> Iterator[Self]:
        token = _active_cancellations.set((*_active_cancellations.get(), self))
        try:
            yield self
        finally:
            _active_cancellations.reset(token)

    def cancel(self) -> None:
        """Kill the run's child processes and their descendants. The run raises `StopRequested`.

        Any thread may call this, any number of times.
        """
        self._is_cancelled = True
        children = {
            session: child
            for session, child in _running_children.copy().items()
            if self in child.cancellations
        }
        if children and sys.platform == "linux":
            _suspend_children(children)
            reaper.kill_processes(set(children), self._marker)  # Scan /proc once for all children.


class _ChildRecord:
    """The scope and the cancellations that were active when a child process started."""

    def __init__(self) -> None:
        self.scope = process_scope.get_current_scope()
        self.cancellations = _active_cancellations.get()
        # Unscoped commands, such as the user's git, may leave daemons running.
        self.marker = f" {_PROCESS_TOKEN}.{next(_command_counter)};" if self.scope else ""
        self.is_signalled = False


def suspend_all() -> None:
    """Cancel every run that has a child process, without a scan of /proc.

    Call this only immediately before the process exits: the reaper then kills the children.
    """
    children = _running_children.copy()
    for child in children.values():
        for cancellation in child.cancellations:
            cancellation._is_cancelled = True
    if sys.platform == "linux":
        _suspend_children(children)


def _suspend_children(children: Mapping[int, _ChildRecord]) -> None:
    """Send SIGSTOP to the scoped `children`, and SIGKILL to the others.

    SIGSTOP frees the CPU, and preserves the parent PIDs by which a scan of /proc finds the
    descendants.
    """
    for child in children.values():
        child.is_signalled = True
    for session, child in children.items():
        _signal_group(session, signal.SIGSTOP if child.scope else signal.SIGKILL)


def _signal_group(group_id: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, number)


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of `thread_count` threads.

    If the block raises or is interrupted, cancel both the pending and the running futures.
    """
    with (
        open_run_cache(inherit=True),
        Cancellation()._make_current() as cancellation,
        process_scope.create_thread_pool(thread_count) as pool,
    ):
        try:
            yield pool
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            cancellation.cancel()
            raise


def stop_scope_processes(scope: process_scope.ProcessScope) -> list[str]:
    """Kill the processes of `scope`, and any that it starts later.

    Returns the command lines of the leaf processes that were running.
    """

    def get_sessions() -> set[int]:
        children = _running_children.copy()
        return {session for session, child in children.items() if child.scope is scope}

    commands = []
    with suppress(OSError):  # No file descriptor is available to read /proc.
        parent_pids = reaper.find_processes(get_sessions())
        leaf_pids = sorted(parent_pids.keys() - parent_pids.values())
        commands = [reaper.read_proc_file(pid, "cmdline") for pid in leaf_pids]
    scope.is_stopped = True
    for session in get_sessions():
        kill_session(session)
    return [os.fsdecode(command.replace(b"\0", b" ")).strip() for command in commands if command]


def is_stopping() -> bool:
    """Return whether the current run is cancelled, or the current scope is stopped."""
    scope = process_scope.get_current_scope()
    return _is_any_cancelled(_active_cancellations.get()) or bool(scope and scope.is_stopped)


def _is_any_cancelled(cancellations: Sequence[Cancellation]) -> bool:
    return any(cancellation.is_cancelled for cancellation in cancellations)


def raise_if_stopping() -> None:
    if is_stopping():
        raise StopRequested


def list_session_members(sessions: Collection[int]) -> Iterator[tuple[int, int]]:
    """Yield the PID and session ID of each process in `sessions`.

    Each child of manybuild is a session leader.
    """
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(ProcessLookupError):
            if (session := os.getsid(pid)) in sessions:
                yield pid, session


def kill_session(session: int) -> None:
    """Kill the child from `start_process` that leads `session`, and its descendants."""
    child = _running_children.get(session)
    if sys.platform != "linux" or (child and child.is_signalled):
        return  # A scan of /proc in each thread would only delay the scan in `Cancellation.cancel`.
    reaper.kill_processes({session}, child.marker if child else "")


def kill_orphans(work_directory: Path) -> None:
    """Kill the processes of an earlier run in `work_directory` whose reaper was also killed.

    The caller must hold the lock of `work_directory`.
    """
    if sys.platform == "linux":
        reaper.kill_processes(set(), f"={work_directory} ")


@cache
def _start_reaper() -> int:
    """Start the reaper, and return its input pipe, which closes when this process exits."""
    read_fd, write_fd = os.pipe()
    command = [sys.executable, "-IS", reaper.__file__, f" {_PROCESS_TOKEN}."]
    # The reaper must not inherit this process's stdout and stderr, or receive signals for its
    # process group.
    stdin_actions = [(os.POSIX_SPAWN_DUP2, read_fd, 0)]
    devnull_actions = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    pid = os.posix_spawn(
        command[0],
        command,
        os.environ,
        file_actions=[*stdin_actions, *devnull_actions],
        setpgroup=0,
    )
    os.close(read_fd)

    @atexit.register
    def stop_reaper() -> None:
        with suppress(BrokenPipeError, ChildProcessError):
            os.write(write_fd, b"0\n")
            os.waitpid(pid, 0)

    return write_fd


def _notify_reaper(line: str) -> None:
    if sys.platform == "linux":
        with _reaper_lock, suppress(BrokenPipeError):
            os.write(_start_reaper(), line.encode())


def start_process(
    command: Command,
    *,
    cwd: Path | str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int | IO[bytes] = subprocess.PIPE,
    stderr: int | IO[bytes] = subprocess.PIPE,
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    def spawn(env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
        with _spawn_slots:
            child = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        descriptor_limit.restore_child_limit(child.pid)
        return child

    log_command(command, cwd)
    return supervise_child(spawn, env)


def log_command(command: Command, cwd: Path | str | None) -> None:
    """Log `command` at DEBUG level, without secrets or the credentials of URLs."""
    if _logger.isEnabledFor(logging.DEBUG):
        redact = redaction.create_environment_redactor()
        # Redact before quoting, which would escape a secret that is already escaped.
        text = shlex.join(redact(str(argument)) for argument in command)
        _logger.debug("running %s in %s", text, cwd or ".")


@contextmanager
def supervise_child[C: ChildProcess](
    spawn: Callable[[Mapping[str, str] | None], C], env: Mapping[str, str] | None
) -> Iterator[C]:
    """Call `spawn` with `env`, and kill the child's session if the block fails or the run stops."""
    raise_if_stopping()
    record = _ChildRecord()
    notify_reaper = _notify_reaper if record.scope else lambda _: None
    if record.scope:
        cancellation_markers = "".join(c._marker for c in record.cancellations)
        marker_value = f"{record.scope.work_directory}{record.marker}{cancellation_markers}"
        env = {**(os.environ if env is None else env), reaper.MARKER_ENV_VAR: marker_value}
        notify_reaper("")  # Start the reaper before the child.
    child = spawn(env)
    with child:
        try:
            _running_children[child.pid] = record
            notify_reaper(f"+{child.pid}\n")
            raise_if_stopping()
            yield child
        except BaseException:
            kill_session(child.pid)
            child.kill()  # For systems without /proc.
            raise
        finally:
            _running_children.pop(child.pid, None)
            notify_reaper(f"-{child.pid}\n")
    raise_if_stopping()  # Callers must not report manybuild's SIGKILL as the command's exit status.


def run_captured(
    command: Command,
    *,
    cwd: Path | str | None = None,
    env: Mapping[str, str] | None = None,
    input: bytes = b"",
) -> subprocess.CompletedProcess[bytes]:
    """Run `command`, and return its exit status, stdout and stderr."""
    stdin = subprocess.PIPE if input else subprocess.DEVNULL
    with start_process(command, cwd=cwd, env=env, stdin=stdin) as child:
        stdout, stderr = child.communicate(input or None)
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def check_output(
    command: Command,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    input: str = "",
) -> str:
    """Run `command` and return its stdout. Raise `CommandError` if it fails."""
    result = run_captured(command, cwd=cwd, env=env, input=input.encode())
    if result.returncode:
        raise CommandError(
            f"{Path(command[0]).name} exited with status {result.returncode}",
            result.stderr.decode(errors="replace").strip(),
        )
    return os.fsdecode(result.stdout)


def run_logged(
    command: Command, log: VariantLog, description: str, *, cwd: Path, env: Mapping[str, str]
) -> None:
    """Run `command`, streaming its output to `log`.

    If it fails, raise a `CommandError` that refers to it as `description`.
    """
    log.write_line(f"$ {shlex.join(map(str, command))}")
    with start_process(command, cwd=cwd, env=env, stderr=subprocess.STDOUT) as child:
        log.write_chunks(_read_output_chunks(child))
    if child.returncode:
        raise CommandError(f"{description} exited with status {child.returncode}")


def _read_output_chunks(child: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield the output of `child` until it exits, even if a descendant keeps the pipe open."""
    assert child.stdout
    with selectors.PollSelector() as selector:  # Unlike epoll, poll requires no descriptor.
        selector.register(child.stdout, selectors.EVENT_READ)
        while child.poll() is None:
            if selector.select(0.1):
                if not (chunk := os.read(child.stdout.fileno(), 1 << 16)):
                    break
                yield chunk
        child.wait()
        kill_session(child.pid)
        while selector.select(0) and (chunk := os.read(child.stdout.fileno(), 1 << 16)):
            yield chunk
