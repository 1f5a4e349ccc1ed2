import json
import os
import shutil
import signal
import uuid

import pytest
from support import container_images
from support.container_images import COMPILER_PACKAGES, get_or_create_image, run_podman
from support.process_control import find_processes, log_contains, start_build, wait_until
from support.projects import run_git

from manybuild.project.locate import get_project_cache_key


@pytest.fixture
def image_tag(toolchains, monkeypatch):
    """A unique tag for an image with Debian's compiler."""
    container_images.use_podman(monkeypatch)
    name = f"localhost/manybuild-tests:{uuid.uuid4().hex}"
    run_podman("tag", get_or_create_image(*COMPILER_PACKAGES), name)
    yield name
    run_podman("untag", name, name)


def list_container_ids(project):
    all_containers = json.loads(run_podman("ps", "--all", "--format=json"))
    return [
        c["Id"]
        for c in all_containers
        if get_project_cache_key(str(project.directory)) in " ".join(c["Command"])
    ]


def get_statuses(variants):
    return {variant_id: variant["status"] for variant_id, variant in variants.items()}


def test_matrix_with_container_and_host_variants(
    project_with_toolchains, image_tag, monkeypatch, tmp_path
):
    project = project_with_toolchains
    monkeypatch.setenv("MANYBUILD_OBJECT_CACHE", str(tmp_path / "objects"))
    monkeypatch.setenv("DECLARED", "yes")
    monkeypatch.setenv("UNDECLARED", "leaked")
    probe_command = (
        "test -e /usr/bin/git || echo bare; git describe --tags; grep -c leaked /proc/1/environ"
    )
    project.write_setuptools_project("int answer(void) { return __GNUC__; }\n").write_config(f"""
        matrix.location = ["host", "system", "managed"]
        build.pass-env = ["DECLARED"]
        build.before = '{probe_command} || echo "declared=$DECLARED"'
        [[rule]]
        when.location = "host"
        build.before = ""
        [[rule]]
        when.location = "system"
        toolchain = {{ image = "{image_tag}", source = "system" }}
        [[rule]]
        when.location = "managed"
        toolchain.image = "{get_or_create_image()}"
    """)
    run_git(project.commit_all().directory, "tag", "v7")

    variants = project.run_build()

    host_variant, system_variant, managed_variant = variants.values()
    image_gcc_version = int(run_podman("run", "--rm", image_tag, "gcc", "-dumpversion"))
    assert [variant.answer for variant in variants.values()] == [14, image_gcc_version, 14]
    for variant in (system_variant, managed_variant):
        assert "\nbare\nv7\n0\ndeclared=yes\n" in variant.log
        assert os.stat(variant.wheel).st_uid == os.getuid()
        assert {test["name"] for test in variant.manifest["tests"]} == {
            test["name"] for test in host_variant.manifest["tests"]
        }
    # The object cache is shared with the host.
    assert (managed_variant["compiled"], managed_variant["reused"]) == (0, 2)
    image_id = run_podman("image", "inspect", "--format={{.Id}}", image_tag).strip()
    assert system_variant.manifest["toolchain"]["image"] == [f"sha256:{image_id}"]
    assert not list_container_ids(project)
    assert set(get_statuses(project.run_build()).values()) == {"up-to-date"}

    # The same name, for an image with no compiler.
    run_podman("tag", get_or_create_image(), image_tag)
    variants = project.run_build(status=1)
    assert list(get_statuses(variants).values()) == ["up-to-date", "failed", "up-to-date"]
    assert variants["cp312-system"]["findings"][0]["cause"] == "build-tool-missing"
    assert "the image has no gcc" in variants["cp312-system"]["error"]
    assert not os.path.exists(f"{system_variant.wheel}.manifest.json")


def test_container_with_shared_cache_and_artifact_store(
    project_with_toolchains, image_tag, tmp_path
):
    project = project_with_toolchains
    project.write_setuptools_project().write_config(
        f'toolchain = {{ image = "{image_tag}", source = "system" }}'
    )

    def build_with_empty_cache(*options):
        """Build with `options`, an empty object cache and no output directory."""
        shutil.rmtree(project.directory / "dist", ignore_errors=True)
        env = {"MANYBUILD_OBJECT_CACHE": str(tmp_path / uuid.uuid4().hex)}
        return project.build_single_variant(
            "--shared-cache", tmp_path / "shared", *options, env=env
        )

    assert build_with_empty_cache("--read-only", "--profile")["compiled"] == 2
    assert "core.c" in (project.directory / "dist/logs/profile.json").read_text()
    assert build_with_empty_cache("--store", tmp_path / "store")["compiled"] == 2
    assert build_with_empty_cache("--store", tmp_path / "store")["status"] == "up-to-date"
    cached_variant = build_with_empty_cache()
    assert (cached_variant["compiled"], cached_variant["reused"], cached_variant.answer) == (
        0,
        2,
        42,
    )


def test_shell_and_lock_work_in_image(project_with_toolchains, image_tag, monkeypatch):
    project = project_with_toolchains
    monkeypatch.setenv("TOKEN", "named-secret")
    project.write_setuptools_project("#error planted\n").write_config(f"""
        toolchain = {{ image = "{image_tag}", source = "system" }}
        build.secrets = ["TOKEN"]
        build.before = "echo left by the build >trace"
    """)
    assert project.run_command("lock").returncode == 0
    assert "setuptools==" in (project.directory / "manybuild.lock").read_text()
    failed_variant = project.build_single_variant(status=1)
    (finding,) = failed_variant["findings"]
    assert finding["cause"] == "source-error"
    assert "error: #error planted" in failed_variant.log.splitlines()[finding["line"] - 1]

    script = "cat trace; echo $TOKEN; test ! -e /usr/bin/git && $CC -c core.c || exit 7"
    result = project.run_command("shell", "-c", script)

    assert (result.returncode, result.stdout) == (7, "left by the build\nnamed-secret\n")
    assert "#error planted" in result.stderr
    assert not list_container_ids(project)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_container_removed_on_signal_and_exposes_no_secret(
    project_with_toolchains, image_tag, monkeypatch, stop_signal
):
    project = project_with_toolchains
    monkeypatch.setenv("TOKEN", secret := uuid.uuid4().hex)
    project.write_setuptools_project().write_config(f"""
        toolchain.image = "{image_tag}"
        build.secrets = ["TOKEN"]
        build.before = "echo token=$TOKEN; sleep 900"
    """)
    with start_build(project) as process:
        wait_until(
            lambda: log_contains(project.directory / "dist/logs/cp312.log", "token=***"), process
        )
        (container_id,) = list_container_ids(project)
        assert secret not in run_podman("inspect", container_id)
        assert not find_processes(secret)
        process.send_signal(stop_signal)
        process.communicate()
    assert process.returncode in (130, -signal.SIGKILL)
    # The run does not wait for the engine.
    wait_until(lambda: not list_container_ids(project))


def test_missing_image_or_engine(project_with_toolchains, image_tag, tmp_path):
    project = project_with_toolchains
    project.write_setuptools_project().write_config('toolchain.image = "manybuild-absent-image"')
    assert (
        "cannot pull the image manybuild-absent-image"
        in project.build_single_variant(status=1)["error"]
    )
    (tmp_path / "git").symlink_to(shutil.which("git"))
    variant = project.build_single_variant(env={"PATH": str(tmp_path)}, status=1)
    assert "toolchain.image requires podman, which is not on PATH" in variant["error"]

    result = project.write_config('toolchain.image = "--privileged"').run_command("plan")
    assert (result.returncode, "toolchain.image" in result.stderr) == (2, True)
