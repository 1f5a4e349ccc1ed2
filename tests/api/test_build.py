import asyncio
import logging
import os
import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.faults import (
    PAUSE_COMMAND,
    assert_output_intact,
    is_process_alive,
    wait_for_pids,
    write_library_project,
)
from support.projects import Project

from manybuild import api
from manybuild.project.locate import get_project_cache_key
from manybuild.toolchain import conda
from manybuild.toolchain.requests import CondaRequest

# A background process in its own session, which the build script does not wait for.
DAEMON_COMMAND = 'setsid sleep 600 > /dev/null 2>&1 & echo $! >> "$MARKS/pids"'


@pytest.fixture
def other_project(toolchains, tmp_path):
    (tmp_path / "other").mkdir()
    yield (project := Project(tmp_path / "other/project"))
    cache_key = get_project_cache_key(str(project.directory))
    shutil.rmtree(toolchains / "work" / cache_key, ignore_errors=True)


def select_project(project, **options):
    return api.PlanOptions(project=project.directory, **options)


def test_cancelling_one_of_two_concurrent_builds(project_with_toolchains, other_project):
    cancelled_markers = write_library_project(other_project, f"{DAEMON_COMMAND}; {PAUSE_COMMAND}")
    surviving_markers = write_library_project(project_with_toolchains, PAUSE_COMMAND)
    cancellation, cancelled_events = api.Cancellation(), []
    with ThreadPoolExecutor(2) as pool:
        cancelled_build = pool.submit(
            api.build_matrix,
            select_project(other_project),
            on_event=cancelled_events.append,
            cancellation=cancellation,
        )
        surviving_build = pool.submit(api.build_matrix, select_project(project_with_toolchains))
        try:
            cancelled_pids = wait_for_pids(cancelled_markers / "pids", 2)
            (surviving_pid,) = wait_for_pids(surviving_markers / "pids", 1)
            assert all(map(is_process_alive, cancelled_pids))

            cancellation.cancel()

            with pytest.raises(api.CancelledError):
                cancelled_build.result()
            assert not any(map(is_process_alive, cancelled_pids))
            assert is_process_alive(surviving_pid)
        finally:
            cancellation.cancel()
            (surviving_markers / "go").touch()

    assert not any(isinstance(event, api.VariantFinished) for event in cancelled_events)
    assert os.listdir(other_project.directory / "dist") == ["logs"]
    result = surviving_build.result()
    (variant,) = result.variants
    assert variant.status is api.VariantStatus.BUILT
    assert variant.compile_counts.compiled_count == 1
    (manifest,) = result.list_manifests(variant)
    assert variant.artifacts == (result.output_directory / manifest.artifact.file,)
    assert_output_intact(result.output_directory)

    # Nothing of the cancellation remains in the process: the same project builds.
    write_library_project(other_project)
    assert not api.build_matrix(select_project(other_project)).has_failures


def test_events_and_results(project_with_toolchains, capfd, caplog):
    project = project_with_toolchains
    command = '[ "$MANYBUILD_AXIS_KIND" = good ]'
    write_library_project(project, command, 'matrix.kind = ["good", "bad"]')
    signal_handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    events, callback_lock = [], threading.Lock()

    def collect_event(event):
        assert callback_lock.acquire(blocking=False), "on_event was called concurrently"
        events.append(event)
        callback_lock.release()

    result = api.build_matrix(select_project(project), on_event=collect_event)

    good, bad = result.variants
    assert (good.status, bad.status, result.has_failures) == ("built", "failed", True)
    assert (bad.artifacts, bad.error) == ((), "build.command exited with status 1")
    assert events[0] == api.BuildStarted((good.recipe, bad.recipe))
    for variant in result.variants:
        variant_events = [e for e in events if getattr(e, "variant_id", "") == variant.recipe.id]
        steps = tuple(e.step for e in variant_events if isinstance(e, api.StepStarted))
        counts = [e.counts for e in variant_events if isinstance(e, api.CompileProgress)]
        assert (steps, counts[-1]) == (variant.steps, variant.compile_counts)
        assert events.index(api.VariantFinished(variant)) > events.index(variant_events[-1])
    assert [step.name for step in good.steps[-3:]] == ["build", "package", "test"]
    with pytest.raises(AttributeError):
        good.status = api.VariantStatus.FAILED
    assert capfd.readouterr() == ("", "")
    assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == signal_handlers

    good_only = select_project(project, only=["good"])
    assert api.build_matrix(good_only).variants[0].status is api.VariantStatus.UP_TO_DATE
    project.write_files({"core.c": "int answer(void) { return 2; }\n"})
    with caplog.at_level(logging.INFO, "manybuild"):
        api.build_matrix(good_only)
    assert "is out of date: the sources changed" in caplog.text
    assert "local executor: building good" in caplog.text


@pytest.mark.parametrize("event_type", [api.StepStarted, api.VariantFinished])
def test_error_in_callback_ends_the_build(project_with_toolchains, event_type):
    write_library_project(project_with_toolchains)
    events = []

    def reject_event(event):
        events.append(event)
        if isinstance(event, event_type):
            raise LookupError("from the callback")

    with pytest.raises(LookupError, match="from the callback"):
        api.build_matrix(select_project(project_with_toolchains), on_event=reject_event)
    assert isinstance(events[-1], event_type)
    for record_path in project_with_toolchains.directory.glob("dist/logs/*.json"):
        assert "from the callback" not in record_path.read_text()


def test_cancelling_a_stalled_git_fetch():
    cancellation = api.Cancellation()
    with ThreadPoolExecutor(1) as pool, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        options = api.PlanOptions(project=f"git+http://127.0.0.1:{server.getsockname()[1]}/a.git")
        build = pool.submit(api.build_matrix, options, cancellation=cancellation)
        with server.accept()[0] as connection:
            cancellation.cancel()
            with pytest.raises(api.CancelledError):
                build.result(timeout=30)
            connection.settimeout(30)
            while connection.recv(4096):  # Until git's HTTP helper has exited.
                pass


def test_conda_solver_inside_an_event_loop(tmp_path, monkeypatch):
    """`init_config`, `open_shell` and a local plan solve in the caller's thread."""
    for subdir in ("linux-64", "noarch"):
        (directory := tmp_path / "conda-forge" / subdir).mkdir(parents=True)
        (directory / "repodata.json").write_text('{"packages": {}, "packages.conda": {}}')
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    request = CondaRequest(part="tools", platform="linux-64", glibc="2.28", specs=("absent",))

    async def solve_request():
        return conda.solve_packages(request, tmp_path / "downloads")

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(api.ManybuildError, match="No candidates"):
                asyncio.run(solve_request())
        finally:
            server.shutdown()


def test_shell_propagates_the_callers_error(project_with_toolchains):
    write_library_project(project_with_toolchains)
    error, options = api.UsageError("from the block"), select_project(project_with_toolchains)
    with pytest.raises(api.UsageError) as raised, api.open_shell(options):
        raise error
    assert raised.value is error


def test_verify_artifacts_accepts_one_path(tmp_path):
    for path in (tmp_path / "absent.whl", str(tmp_path / "absent.whl")):
        with pytest.raises(api.UsageError, match=r"absent\.whl is not a file"):
            api.verify_artifacts(path)


def test_lock_and_shell(project_with_toolchains):
    project = project_with_toolchains
    write_library_project(project)
    plan_options, events = select_project(project), []

    lock = api.lock_matrix(plan_options, on_event=events.append)
    with api.open_shell(plan_options, fresh=True) as environment:
        command = environment.create_command(["sh", "-c", "$CC -c $NAME"], {"NAME": "core.c"})
        subprocess.run(command.args, cwd=command.cwd, env=command.env, check=True)
        assert (environment.directory / "core.o").exists()

    assert events == [api.VariantResolved(environment.variant_id)]
    assert lock.path == project.directory / "manybuild.lock"
    assert any("/gcc_impl" in package for package in lock.conda_packages)


def test_cancelled_before_start(project):
    write_library_project(project)
    (cancellation := api.Cancellation()).cancel()
    for function in (api.build_matrix, api.lock_matrix, api.run_gpu_tests):
        with pytest.raises(api.CancelledError):
            function(select_project(project), cancellation=cancellation)
    assert not (project.directory / "dist").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"jobs": 0}, "invalid job count 0"),
        ({"install": True}, "--install requires --local"),
        ({"cluster_address": " "}, "empty address"),
        ({"output_directory": ".."}, "contains the project"),
    ],
)
def test_invalid_options(project, monkeypatch, options, expected_message):
    write_library_project(project)
    monkeypatch.chdir(project.directory)
    with pytest.raises(api.UsageError, match=expected_message):
        api.build_matrix(select_project(project), api.BuildOptions(**options))
