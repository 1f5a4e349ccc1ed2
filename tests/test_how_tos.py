"""Run the commands of the tutorial and the how-to guides verbatim."""

import json

import pytest
from support import nvml
from support.projects import Project, copy_example, run_git


def test_tutorial(doc_runner):
    doc_runner.run_page("docs/tutorial.md")


@pytest.mark.slow
def test_torch_extension_guide(doc_runner):
    doc_runner.run_page("docs/torch-extension.md")
    (manifest,) = doc_runner.working_directory.glob("dist/*.manifest.json")
    results = {test["name"]: test["result"] for test in json.loads(manifest.read_text())["tests"]}
    assert results["test.command"] == results["verify.gpu-archs"] == "passed"


def test_cmake_library_guide(doc_runner):
    doc_runner.run_page("docs/cmake-library.md")


def test_cibuildwheel_migration_guide(doc_runner):
    doc_runner.run_page("docs/cibuildwheel.md")


def test_local_build_guide(doc_runner, tmp_path):
    # The page's git host is a local directory here, and its GPU is a mock NVML.
    copy_example("saxpy", origin := tmp_path / "host/saxpy.git")
    run_git(Project(origin).commit_all().directory, "tag", "v1.0.0")
    doc_runner.env |= nvml.create_mock_gpu_env(tmp_path, gpu_count=1) | {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{origin.parent}/.insteadOf",
        "GIT_CONFIG_VALUE_0": "https://example.org/",
        "GIT_ALLOW_PROTOCOL": "file",
    }
    doc_runner.run_page("docs/no-wheel.md")
    (manifest,) = doc_runner.working_directory.glob("dist/*.manifest.json")
    assert json.loads(manifest.read_text())["recipe"]["build"]["gpu-archs"] == ["8.6"]
