"""Faults that corrupt a cache. Each test has a private one."""

import base64
import shutil
import signal
import urllib.request

from support.faults import (
    PAUSE_COMMAND,
    SYSTEM_TOOLCHAIN_SETTING,
    start_faulty_server,
    start_manybuild,
    wait_for_pids,
    write_library_project,
)

from manybuild.cache.ownership import MARKER_FILENAME

PASSWORD = "hunter2hunter2"


def test_failed_or_corrupted_download_is_repeated(project_with_toolchains, private_cache, tmp_path):
    cache, urls = private_cache
    (url,) = (url for url in urls if "/ninja-" in url)
    (mirror_file := tmp_path / "mirror" / url.split("/", 3)[3]).parent.mkdir(parents=True)
    urllib.request.urlretrieve(url, mirror_file)
    shutil.rmtree(cache / "downloads/conda" / mirror_file.stem)
    write_library_project(project_with_toolchains, "ninja --version", SYSTEM_TOOLCHAIN_SETTING)
    authorization = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
    with start_faulty_server(tmp_path / "mirror", authorization) as server:
        env = {"CONDA_CHANNEL_ALIAS": f"http://me:{PASSWORD}@{server.address}"}
        server.fault = "truncate"
        failed_variant = project_with_toolchains.build_single_variant(env=env, status=1)
        assert failed_variant["findings"][0]["cause"] == "network-failure", failed_variant.log
        assert PASSWORD not in failed_variant.log + str(failed_variant)

        server.fault = "stall"
        for signal_number, exit_code in {signal.SIGINT: 130, signal.SIGKILL: -9}.items():
            server.stall_event.clear()
            with start_manybuild(
                "build", project_with_toolchains.directory, env=env
            ) as build_process:
                assert server.stall_event.wait(300)
                build_process.send_signal(signal_number)
                assert build_process.wait() == exit_code

        server.fault = ""
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1 login me password {PASSWORD}\n")
        env = {"CONDA_CHANNEL_ALIAS": f"http://{server.address}", "NETRC": str(tmp_path / "netrc")}
        project_with_toolchains.build_single_variant(env=env)

        # Writing in place also corrupts the hard-linked download. Only this package is private to
        # the test.
        (ninja,) = cache.glob("toolchains/tools-*/bin/ninja")
        ninja.write_bytes(bytes(len(original_bytes := ninja.read_bytes())))
        project_with_toolchains.write_files({"more": ""}).build_single_variant(env=env)
        assert ninja.read_bytes() == original_bytes


def test_corrupted_objects_and_environments_are_recreated(project_with_toolchains, private_cache):
    cache, _ = private_cache
    write_library_project(
        project_with_toolchains,
        "python -c 'import six; six.PY3'",
        f'{SYSTEM_TOOLCHAIN_SETTING}\nbuild.requires = ["six"]',
    )
    original_bytes = (
        project_with_toolchains.build_single_variant().get_artifact(".tar.gz").read_bytes()
    )
    (six,) = cache.glob("toolchains/venv-*/lib/python*/site-packages/six.py")
    six.write_bytes(b"#" * six.stat().st_size)
    next(cache.glob("toolchains/host-*/sh")).unlink()
    next(cache.glob("toolchains/tools-*/.manybuild-complete")).write_bytes(b"\xff")
    for path in (path for path in cache.glob("objects/**") if path.is_file()):
        path.write_bytes(path.read_bytes()[:-9])
    for path in cache.glob("solutions/*"):
        if path.read_bytes().startswith(b'{"six=='):
            path.write_bytes(b'{"\xff')
    for path in project_with_toolchains.directory.glob("dist/**/*.json"):
        path.write_bytes(b"\0" * 99)
    rebuilt_variant = project_with_toolchains.build_single_variant()
    assert (rebuilt_variant["status"], rebuilt_variant["compiled"]) == ("built", 1)
    assert rebuilt_variant.get_artifact(".tar.gz").read_bytes() == original_bytes

    six.write_bytes(b"#")
    next(cache.glob("toolchains/venv-*/.manybuild-complete")).write_bytes(b"")
    assert (
        project_with_toolchains.write_files({"more": ""}).build_single_variant()["status"]
        == "built"
    )


def test_clean_waits_for_build_and_preserves_artifacts(project_with_toolchains, private_cache):
    marker_directory = write_library_project(
        project_with_toolchains, PAUSE_COMMAND, SYSTEM_TOOLCHAIN_SETTING
    )
    with start_manybuild("build", project_with_toolchains.directory) as build_process:
        wait_for_pids(marker_directory / "pids", 1)
        with (
            start_manybuild("clean", project_with_toolchains.directory) as clean_process,
            start_manybuild(
                "clean", project_with_toolchains.directory, "--all"
            ) as clean_all_process,
        ):
            for child in (clean_process, clean_all_process):
                assert "waiting for a build" in child.stderr.readline()
            (marker_directory / "go").touch()
            assert [
                child.wait() for child in (build_process, clean_process, clean_all_process)
            ] == [0, 0, 0]
    files = (
        path
        for path in private_cache[0].rglob("*")
        if path.is_file() and path.parent.name != "locks"
    )
    assert {path.name for path in files} <= {MARKER_FILENAME, "pruned"}
    assert list(project_with_toolchains.directory.glob("dist/*.tar.gz"))
