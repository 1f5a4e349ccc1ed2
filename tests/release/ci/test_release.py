"""Run the pipelines' shell steps with the real manybuild and real compilers."""

import json
import shutil
import sys

import pytest
from support import nvml
from support.pipelines import PIPELINE_FILES, CiSimulator, Event, write_installer_wheel
from support.projects import Project, run_manybuild

from manybuild.cli.main import main
from manybuild.project.locate import get_project_cache_key

KERNEL_SOURCE = """
__global__ void kernel(int *out) { *out = 1; }
extern "C" int answer(void) { return 7; }
"""
CMAKE_SOURCES = """
if(WITH_CUDA)
  enable_language(CUDA)
  target_sources(tiny PRIVATE kernel.cu)
else()
  target_sources(tiny PRIVATE plain.c)
endif()
"""
CONFIGURATION = """
matrix.accel = ["cpu", "cuda-12.8"]
build.gpu-archs = ["8.0"]
package.default.accel = "cpu"
test.gpu-command = 'python -c "import tiny; assert tiny.answer() == 7"; test ! -e "{root}/broken"'
ci.gpu-runner = "gpu"
ci.python = "{python}"
ci.install = "{wheel}"
ci.publish = "{root}/site"
ci.require-gpu-tests = true
[[rule]]
when.accel = "cuda"
build.defines.WITH_CUDA = true
"""


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("release")


@pytest.fixture(scope="module")
def project(release_directory):
    project = Project(release_directory / "tiny").write_cmake_project(
        {}, languages="C", extra_cmake=CMAKE_SOURCES
    )
    project.write_files({"kernel.cu": KERNEL_SOURCE, "plain.c": "int answer(void) { return 1; }\n"})
    project.write_config(
        CONFIGURATION.format(
            python=sys.executable,
            wheel=write_installer_wheel(release_directory),
            root=release_directory,
        )
    )
    for system in PIPELINE_FILES:
        assert main(["ci", system, str(project.directory), "--write"]) == 0
    return project.commit_all()


@pytest.fixture(scope="module")
def _shared_runners(release_directory, project):
    # With the store, only the first of these tests compiles.
    runner_env = {"MANYBUILD_STORE": str(release_directory / "store"), "PIP_NO_INDEX": "1"}
    return CiSimulator(release_directory, project.directory, machines={"": runner_env})


@pytest.fixture
def runners(_shared_runners, project, toolchains, tmp_path):
    _shared_runners.machines["gpu"] = nvml.create_mock_gpu_env(tmp_path, gpu_count=1)
    yield _shared_runners
    for checkout in (_shared_runners.workspace, project.directory):
        shutil.rmtree(
            toolchains / "work" / get_project_cache_key(str(checkout)), ignore_errors=True
        )


def read_gpu_test_results(directory):
    (path,) = directory.glob("*+cu128-*.manifest.json")
    tests = json.loads(path.read_text())["tests"]
    return [test["result"] for test in tests if test["name"] == "test.gpu-command"]


@pytest.mark.parametrize("system", PIPELINE_FILES)
def test_shards_form_complete_release(system, runners, groovy_process, release_directory):
    shutil.rmtree(site := release_directory / "site", ignore_errors=True)
    if system == "github":
        shutil.rmtree(release_directory / "store", ignore_errors=True)
    jobs = runners.run_pipeline(system, Event(tag="v1.0"), groovy_process)
    assert not [job.log for job in jobs.values() if not job.succeeded]
    assert list(jobs) == [
        *("check", "build 1/2 cpu", "build 2/2 cu128", "test 2/2 cu128", "gather", "publish")
    ]
    assert "GPU tests passed: cp312-cu128\nThe release is complete." in jobs["gather"].log
    assert "tiny-1.0-cp312-" in (site / "simple/tiny/index.html").read_text()
    assert "tiny-1.0+cu128-cp312-" in (site / "cu128/simple/tiny/index.html").read_text()
    assert read_gpu_test_results(runners.workspace / "dist") == ["passed"]
    if system == "github":
        assert "cp312-cu128" in runners.summary.read_text()
        assert "\n  objects " in jobs["build 1/2 cpu"].log  # The prune step found the objects.
        # A tag saves its cache only after a failure.
        assert not list(release_directory.glob("caches/*@*"))


def test_gpu_test_accepts_nightly_build(project, runners, tmp_path):
    project.build_single_variant("--only=*-cu128", "--nightly", "-o", tmp_path / "output")
    result = project.run_command("test", "-o", tmp_path / "output", env=runners.machines["gpu"])
    assert (result.returncode, read_gpu_test_results(tmp_path / "output")) == (0, ["passed"]), (
        result.stderr
    )


def test_gpu_result_recorded_only_for_matching_artifact(
    project, runners, release_directory, tmp_path
):
    output, gpu_env = tmp_path / "output", runners.machines["gpu"]
    wheel = project.build_single_variant(
        "--only=*-cu128", "-o", output, env=runners.machines[""]
    ).wheel

    def run_failing_test(env=gpu_env, *options):
        result = project.run_command("test", "-o", output, "--json", *options, env=env)
        assert result.returncode == 1, result.stderr
        (variant,) = json.loads(result.stdout)["variants"]
        assert read_gpu_test_results(output) == [variant["result"]]
        return variant["result"], variant["error"]

    result, error = run_failing_test(nvml.create_mock_gpu_env(tmp_path, gpu_count=0))
    assert (result, "no GPU of the variant's vendor" in error) == ("not run", True)
    assert (
        "other sources or settings" in run_failing_test(gpu_env, "--set=build.cxx-standard=20")[1]
    )
    wheel_bytes = wheel.read_bytes()
    wheel.write_bytes(wheel_bytes + b"\0")
    assert "does not match the SHA-256" in run_failing_test()[1]
    wheel.write_bytes(wheel_bytes)
    assert project.run_command("test", "--gpu-runner", "another").returncode == 2

    (release_directory / "broken").touch()
    try:
        assert run_failing_test()[0] == "failed"
    finally:
        (release_directory / "broken").unlink()
    check_result = run_manybuild(
        "publish", output, "--project", project.directory, "--only=*-cu128", "--check"
    )
    assert (check_result.returncode, "test.gpu-command failed" in check_result.stdout) == (1, True)
