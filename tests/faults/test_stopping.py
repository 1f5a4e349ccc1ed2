"""Signals, hung builds and concurrent runs."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support.faults import (
    PAUSE_COMMAND,
    assert_output_intact,
    is_process_alive,
    start_manybuild,
    wait_for_pids,
    wait_until,
    write_library_project,
)
from support.projects import run_manybuild

from manybuild.util.files import contains_any
from manybuild.util.reaper import read_proc_file

# Starts a daemon, a process with an empty environment, and a compiler that blocks on its input.
HANG_SCRIPT = """[ -e "$MARKS/go" ] || {
    setsid sleep 999 & echo $! >> "$MARKS/pids"
    env -i sleep 999 & echo $! >> "$MARKS/pids"
    mkfifo never.h; echo '#include "never.h"' > stuck.c; $CC -c stuck.c
}"""


def list_descendant_pids(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def wait_for_hang(build_process, marker_directory):
    """Wait until the compiler of `build_process` blocks, and return the PIDs of all descendants."""
    wait_for_pids(marker_directory / "pids", 2)

    def list_process_names():
        return [read_proc_file(pid, "comm") for pid in list_descendant_pids(build_process.pid)]

    wait_until(lambda: b"cc1\n" in list_process_names())
    return list_descendant_pids(build_process.pid)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=repr)
def test_signal_kills_all_processes_and_preserves_cache(project_with_toolchains, signal_number):
    marker_directory = write_library_project(project_with_toolchains, HANG_SCRIPT)
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        descendant_pids = wait_for_hang(build_process, marker_directory)
        os.killpg(build_process.pid, signal_number)
        stderr = build_process.communicate()[1]
    wait_until(lambda: not any(map(is_process_alive, descendant_pids)))
    if signal_number != signal.SIGKILL:
        assert (build_process.returncode, stderr.splitlines()[-1]) == (130, "interrupted")
        assert "Traceback" not in stderr
    assert not list(project_with_toolchains.directory.glob("dist/*.*"))
    (marker_directory / "go").touch()
    assert project_with_toolchains.build_single_variant()["reused"] == 1


def test_next_run_kills_orphans_after_reaper_killed(project_with_toolchains):
    marker_directory = write_library_project(project_with_toolchains, HANG_SCRIPT)
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        descendant_pids = wait_for_hang(build_process, marker_directory)
        (reaper_pid,) = (
            pid for pid in descendant_pids if b"reaper.py" in read_proc_file(pid, "cmdline")
        )
        os.kill(reaper_pid, signal.SIGKILL)
    daemon_pid, unmarked_pid = wait_for_pids(marker_directory / "pids", 2)
    os.kill(unmarked_pid, signal.SIGKILL)  # Only the reaper could identify this process.
    assert is_process_alive(daemon_pid)
    (marker_directory / "go").touch()
    project_with_toolchains.build_single_variant()
    assert not any(map(is_process_alive, descendant_pids))


def test_sigkill_at_each_step_leaves_output_consistent(project_with_toolchains):
    write_library_project(project_with_toolchains)
    output_directory = (
        project_with_toolchains.write_files({"dist/mine.txt": "mine"}).directory / "dist"
    )
    project_with_toolchains.build_single_variant()
    for step in ("toolchain", "source", "requirements", "build", "package", "test", "built"):
        project_with_toolchains.write_files({"core.c": f"int {step}(void) {{ return 1; }}\n"})
        with start_manybuild("build", project_with_toolchains.directory) as build_process:
            assert any(f": {step}" in line for line in build_process.stderr)
        assert_output_intact(output_directory)
    variant = project_with_toolchains.build_single_variant()
    assert (
        b"built"
        in (variant.extract_archive(output_directory.parent.parent) / "lib/libtiny.so").read_bytes()
    )
    assert (output_directory / "mine.txt").read_text() == "mine"
    assert not list(output_directory.rglob("*.partial"))


def test_hung_variant_times_out_and_others_build(project_with_toolchains):
    extra_config = (
        'matrix.kind = ["hung", "healthy"]\nrule = [{ when.kind = "hung", build.timeout = "3s" }]'
    )
    hang_script = f'[ "$MANYBUILD_AXIS_KIND" = healthy ] || {HANG_SCRIPT}'
    marker_directory = write_library_project(project_with_toolchains, hang_script, extra_config)
    # With one job, the healthy variant must wait for the blocked compiler.
    hung_variant, healthy_variant = project_with_toolchains.run_build("-j1", status=1).values()
    (finding,) = hung_variant["findings"]
    assert (finding["cause"], healthy_variant["status"]) == ("timeout", "built")
    assert "timed out after 3s" in finding["evidence"]
    if (marker_directory / "pids").exists():  # A slow machine may not have got that far.
        assert not any(map(is_process_alive, wait_for_pids(marker_directory / "pids", 1)))
    (marker_directory / "go").touch()
    rebuilt_variants = project_with_toolchains.run_build("--set", "build.timeout=1h").values()
    assert [variant["status"] for variant in rebuilt_variants] == ["built", "up-to-date"]


def test_concurrent_run_waits_and_is_up_to_date(project_with_toolchains):
    marker_directory = write_library_project(project_with_toolchains, PAUSE_COMMAND)
    with start_manybuild("build", project_with_toolchains.directory) as first_run:
        wait_for_pids(marker_directory / "pids", 1)
        with start_manybuild("build", project_with_toolchains.directory, "--json") as second_run:
            assert "waiting for another run" in second_run.stderr.readline()
            (marker_directory / "go").touch()
            (variant,) = json.loads(second_run.communicate()[0])["variants"]
        assert (first_run.wait(), variant["status"]) == (0, "up-to-date")


def test_sigterm_exits_despite_blocked_thread(project_with_toolchains):
    marker_directory = write_library_project(
        project_with_toolchains, f"{PAUSE_COMMAND}; echo output; echo $$ >> $MARKS/pids; sleep 999"
    )
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        (build_pid,) = wait_for_pids(marker_directory / "pids", 1)
        (log_path,) = project_with_toolchains.directory.glob("dist/logs/*.log")
        log_path.unlink()
        os.mkfifo(log_path)  # Opening it blocks, like a file on an unreachable NFS server.
        (marker_directory / "go").touch()
        wait_for_pids(marker_directory / "pids", 2)
        build_process.terminate()
        stderr = build_process.communicate()[1]
    assert build_process.returncode == 130
    assert stderr.splitlines()[-1] == "interrupted"
    wait_until(lambda: not is_process_alive(build_pid))


def test_long_step_prints_progress_and_killed_run_resets_an_earlier_failure(
    project_with_toolchains,
):
    command = (
        f"""[ "$MANYBUILD_AXIS_KIND" = quick ] || {{ [ -e "$MARKS/slow" ]; {PAUSE_COMMAND}; }}"""
    )
    marker_directory = write_library_project(
        project_with_toolchains, command, 'matrix.kind = ["quick", "slow"]'
    )
    assert project_with_toolchains.build_single_variant("--only", "slow", status=1)["findings"]
    (marker_directory / "slow").touch()
    code = (
        "from manybuild.cli import main, progress\n"
        "progress.PROGRESS_INTERVAL_SECONDS = 0.05; main.main()"
    )
    arguments = [sys.executable, "-c", code, "build", project_with_toolchains.directory, "-j2"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as build_process:
        try:
            assert any(line.startswith("quick: built") for line in build_process.stderr)
            assert any(
                re.match(r"slow: build for .*(compiled|reused)", x) for x in build_process.stderr
            )
            assert "1 of 2 done\n" in build_process.stderr
        finally:
            build_process.kill()
    report = json.loads(
        run_manybuild("report", project_with_toolchains.directory / "dist", "--json").stdout
    )
    assert [variant["status"] for variant in report["variants"]] == ["built", "no result"]
    assert report["variants"][1]["record"]["findings"] == []
    assert (project_with_toolchains.directory / "dist/logs/quick.json").exists()


def test_interrupt_ends_a_process_whose_thread_holds_the_gil():
    code = """if True:
        import ctypes, signal, threading, time
        from manybuild.cli import interrupts
        interrupts.install_handlers()
        interrupts.set_cleanup_timeout(1)
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            threading.Thread(target=ctypes.PyDLL(None).sleep, args=[999]).start()
            time.sleep(999)
    """
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 130


def test_chunked_search_finds_a_needle_across_chunks(tmp_path):
    (path := tmp_path / "data").write_bytes(bytes((1 << 20) - 3) + b"needle")
    assert contains_any(path, [b"x", b"needle"])
    assert not contains_any(path, [b"needles"])
