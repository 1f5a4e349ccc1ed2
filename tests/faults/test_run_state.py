"""A run shares no state with an earlier or concurrent run in the same process."""

import gc
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.faults import wait_until

from manybuild.cache.directory import Cache
from manybuild.cache.remote_storage import RemoteStorage
from manybuild.compile.memory_monitor import MemoryMonitor
from manybuild.toolchain import network, system
from manybuild.util import process
from manybuild.util.process import Cancellation, StopRequested
from manybuild.util.variant_log import VariantLog


def test_configuration_is_read_once_in_each_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDARC", str(condarc := tmp_path / "condarc"))
    condarc.write_text("channel_alias: first")
    with Cancellation().activate():
        assert network.load_condarc().channel_alias == "first"
        condarc.write_text("channel_alias: second")
        with process.open_thread_pool(1) as pool:
            assert pool.submit(network.load_condarc).result().channel_alias == "first"
    with Cancellation().activate():
        assert network.load_condarc().channel_alias == "second"
    condarc.write_text("channel_alias: third")
    assert network.load_condarc().channel_alias == "third"


def test_later_run_detects_another_system_linker(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with Cancellation().activate():
        previous_identity = system.find_system_compiler("gcc", None).identity
    (tmp_path / "ld").touch(0o755)
    with Cancellation().activate():
        assert system.find_system_compiler("gcc", None).identity != previous_identity


@pytest.mark.parametrize("is_holder_shared", [False, True])
def test_lock_excludes_another_run_whose_wait_can_be_cancelled(tmp_path, caplog, is_holder_shared):
    caplog.set_level(logging.INFO, "manybuild")
    cancellation, wait_event = Cancellation(), threading.Event()

    def acquire_in_other_run():
        with cancellation.activate(), Cache(tmp_path).acquire_lock("a", on_wait=wait_event.set):
            pass

    with ThreadPoolExecutor() as pool, Cache(tmp_path).acquire_lock("a", shared=is_holder_shared):
        future = pool.submit(acquire_in_other_run)
        assert wait_event.wait(60)
        cancellation.cancel()
        assert isinstance(future.exception(60), StopRequested)
    assert caplog.messages == [f"waiting for the lock {tmp_path}/locks/a"]


def test_background_threads_end_with_their_run(tmp_path):
    previous_threads = set(threading.enumerate())
    monitor = MemoryMonitor(1 << 30)
    storage = RemoteStorage(str(tmp_path / "remote"), "the cache", writable=True, warn=pytest.fail)
    (path := tmp_path / "entry").write_text("content")
    for index in range(10):
        storage.enqueue_upload(path, str(index))
    storage.wait_for_uploads()
    assert [storage.read_bytes(str(index)) for index in range(10)] == [b"content"] * 10
    del monitor
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= previous_threads)


def test_command_is_logged_without_secrets(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DEPLOY", "it's declared")
    monkeypatch.setenv("UPLOAD_TOKEN", "undeclared")
    VariantLog(tmp_path / "log", secret_names=["DEPLOY"])
    caplog.set_level(logging.DEBUG, "manybuild")
    arguments = ["-DKEY=it's declared", "undeclared", "https://me:hunter2@example.invalid/a"]
    process.check_output(["true", *arguments], cwd=tmp_path)
    assert caplog.messages == [
        f"running true '-DKEY=***' '***' https://example.invalid/a in {tmp_path}"
    ]
