import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from support.faults import is_process_alive, wait_until, write_library_project
from support.projects import SCIKIT_BUILD_PYPROJECT, run_git, run_manybuild


def get_statuses(variants):
    return {variant_id: variant["status"] for variant_id, variant in variants.items()}


def snapshot_sources(directory):
    files = (path for path in directory.rglob("*") if "dist" not in path.parts)
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def test_rebuild_triggers(project_with_toolchains):
    project = project_with_toolchains
    config = 'matrix.mode = ["a", "b"]\nbuild.before = "touch written-by-the-build"\n'
    project.write_setuptools_project().write_config(config).commit_all()
    original_snapshot = snapshot_sources(project.directory)
    first_variants = project.run_build()
    assert snapshot_sources(project.directory) == original_snapshot
    variant = first_variants["cp312-a"]
    sha256 = hashlib.sha256(variant.wheel.read_bytes()).hexdigest()
    assert variant.manifest["artifact"]["sha256"] == sha256
    assert (
        variant.manifest["sources"]["commit"]
        == run_git(project.directory, "rev-parse", "HEAD").strip()
    )
    assert any("/gcc_impl" in package for package in variant.manifest["toolchain"]["compiler"])

    log_time = os.stat(variant["log"]).st_mtime_ns
    (project.directory / "core.c").touch()
    assert set(get_statuses(project.run_build()).values()) == {"up-to-date"}
    assert os.stat(variant["log"]).st_mtime_ns == log_time

    variant.wheel.write_bytes(b"corrupted")
    assert get_statuses(project.run_build()) == {"cp312-a": "built", "cp312-b": "up-to-date"}

    project.write_files({"core.c": "int answer(void) { return 2; }\n"})
    assert [variant.answer for variant in project.run_build().values()] == [2, 2]

    project.write_config(config + 'rule = [{ when.mode = "b", build.env.X = "1" }]')
    assert get_statuses(project.run_build()) == {"cp312-a": "up-to-date", "cp312-b": "built"}


def test_new_git_tag_changes_version(project_with_toolchains):
    project = project_with_toolchains
    pyproject = """
        build-system.requires = ["setuptools", "setuptools-scm"]
        project = { name = "tiny", dynamic = ["version"] }
        [tool.setuptools_scm]
    """
    project.write_setuptools_project().write_files({"pyproject.toml": pyproject})
    script = (project.directory / "setup.py").read_text().replace('version="1.0", ', "")
    project.write_files({"setup.py": script}).write_config('matrix.accel = ["cpu"]').commit_all()
    run_git(project.directory, "tag", "v1.0")
    project.commit_all()
    assert project.build_single_variant().wheel.name.startswith("tiny-1.1.dev1+g")
    run_git(project.directory, "tag", "v2.0")
    assert project.build_single_variant().wheel.name.startswith("tiny-2.0+cpu-")


def test_failure_is_isolated_and_removes_stale_manifest(project_with_toolchains):
    project = project_with_toolchains
    project.write_setuptools_project().write_config(
        'matrix.mode = ["BAD", "GOOD"]\nbuild.env.CPPFLAGS = "-D{mode}"'
    )
    previous_wheel = project.run_build()["cp312-BAD"].wheel
    project.write_files(
        {"core.c": "#ifdef BAD\n#error planted\n#endif\nint answer() { return 1; }\n"}
    )

    variants = project.run_build(status=1)

    assert get_statuses(variants) == {"cp312-BAD": "failed", "cp312-GOOD": "built"}
    assert "#error planted" in variants["cp312-BAD"].log
    assert variants["cp312-BAD"]["artifacts"] == []
    assert not Path(f"{previous_wheel}.manifest.json").exists()


def test_failure_keeps_manifests_of_other_releases(project_with_toolchains):
    project = project_with_toolchains

    def list_verified_versions():
        return sorted(path.name.split("-")[1] for path in project.directory.glob("dist/*.json"))

    project.write_setuptools_project().write_config('package.version = "1.0"').run_build()
    project.write_config('package.version = "1.1"').run_build()
    project.write_config('package.version = "1.1"\ntest.command = "false"').run_build(status=1)
    assert list_verified_versions() == ["1.0"]

    # If only the build determines the version, a build of a clean commit is kept.
    project.write_config().commit_all()
    project.run_build()
    project.write_files({"core.c": "#error planted\n"}).run_build(status=1)
    assert list_verified_versions() == ["1.0"]


def test_wheel_with_failed_test_is_not_published(project_with_toolchains):
    project_with_toolchains.write_setuptools_project().write_config(
        'test.command = "exit 3"'
    ).run_build(status=1)
    assert os.listdir(project_with_toolchains.directory / "dist") == ["logs"]


def test_abi3_wheel_built_once_and_tested_on_each_python(project_with_toolchains):
    project = project_with_toolchains
    project.write_setuptools_project(
        extension='py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x030B0000")]',
        setup='options={"bdist_wheel": {"py_limited_api": "cp311"}}',
    )
    variants = project.write_config(python=["3.13", "3.11", "3.12"]).run_build()
    (wheel,) = {variant.wheel for variant in variants.values()}
    assert "cp311-abi3" in wheel.name
    assert [
        variant_id for variant_id, v in variants.items() if "manybuild: step build" in v.log
    ] == ["cp311"]
    assert variants["cp311"].log.count("\nanswer=42") == 3
    assert set(get_statuses(project.run_build()).values()) == {"up-to-date"}
    assert project.build_single_variant("--only", "cp313")["status"] == "up-to-date"

    variants = project.write_config(python=["3.11", "3.12", "3.13", "3.14"]).run_build()
    assert list(variants["cp314"].manifest["variants"]) == ["cp311", "cp312", "cp313", "cp314"]


def test_undeclared_py3_none_wheel_published_once(project_with_toolchains):
    project = project_with_toolchains
    cmake_lists = """
        cmake_minimum_required(VERSION 3.26)
        project(tiny C)
        add_library(core SHARED core.c)
        install(TARGETS core DESTINATION tiny)
    """
    files = {
        "pyproject.toml": SCIKIT_BUILD_PYPROJECT,
        "CMakeLists.txt": cmake_lists,
        "core.c": "int answer;",
    }
    config = 'build.config-settings."wheel.py-api" = "py3"\n'
    variants = project.write_files(files).write_config(config, python=["3.12", "3.13"]).run_build()
    assert variants["cp312"].wheel == variants["cp313"].wheel
    assert variants["cp313"]["served_by"] == "cp312"

    project.write_config(config + 'build.env.X = "{python}"', python=["3.12", "3.13"])
    (failed_variant,) = (v for v in project.run_build(status=1).values() if v["status"] == "failed")
    assert failed_variant["findings"][0]["cause"] == "name-collision"


def test_py3_none_wheel_from_install_prefix_covers_each_python(project_with_toolchains):
    project = project_with_toolchains

    def write_project(outputs):
        config = f'matrix.python = ["3.12", "3.13"]\npackage.outputs = {outputs}'
        write_library_project(project, extra_config=config)

    write_project('["wheel"]')
    variants = project.write_files({".gitignore": "dist\n"}).commit_all().run_build()
    output_directory = project.directory / "dist"
    result = run_manybuild("publish", output_directory, "--project", project.directory, "--check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "-py3-none-" in variants["cp312"].wheel.name
    assert variants["cp313"].wheel == variants["cp312"].wheel
    assert variants["cp313"]["served_by"] == "cp312"
    manifest = variants["cp312"].manifest
    assert list(manifest["variants"]) == ["cp312", "cp313"]
    install_tests = [test for test in manifest["tests"] if test["name"] == "install"]
    assert [test["variant"] for test in install_tests] == ["cp312", "cp313"]
    assert set(get_statuses(project.run_build()).values()) == {"up-to-date"}

    # Each Python version has its own archive, so one build cannot cover both.
    write_project('["wheel", "archive"]')
    variants = project.run_build(status=1)
    assert [v["findings"][0]["cause"] for v in variants.values()] == ["name-collision"] * 2


def test_interrupt_leaves_no_process_or_artifact(project_with_toolchains, tmp_path):
    project = project_with_toolchains
    pid_file = tmp_path / "pid"
    # ninja starts each command in a new process group.
    rules = f"rule wait\n  command = sleep 300 & echo $$! > {pid_file}; wait\nbuild never: wait\n"
    project.write_setuptools_project().write_files({"build.ninja": rules}).write_config(
        'build.before = "ninja"'
    )
    command = [sys.executable, "-m", "manybuild", "build", project.directory]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (pid_file.exists() and pid_file.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    wait_until(lambda: not is_process_alive(int(pid_file.read_text())))
    assert os.listdir(project.directory / "dist") == ["logs"]


def test_git_url_cross_build_writes_to_current_directory(project_with_toolchains, tmp_path):
    project_with_toolchains.write_setuptools_project().write_config(
        'matrix.arch = ["aarch64"]'
    ).commit_all()
    result = run_manybuild("build", project_with_toolchains.directory.as_uri(), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "dist/tiny-1.0-cp312-cp312-manylinux_2_28_aarch64.whl").exists()
    assert "\nanswer=42" in (tmp_path / "dist/logs/cp312-aarch64.log").read_text()
