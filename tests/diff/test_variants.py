import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.projects import Project, run_git, run_manybuild

from manybuild.diff.changes import diff_descriptions

MATRIX = 'matrix.accel = ["cpu", "cuda-12.8"]\n'


def run_diff(project, *arguments, status=0):
    result = project.run_command("diff", "--json", *arguments)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def test_variant_diff_lists_settings_flags_and_packages(project):
    project.write_cmake_project({}).write_config(
        MATRIX + 'build.defines.KIND = "{accel}"\nbuild.gpu-archs = ["8.0"]'
    )
    result = run_manybuild("diff", "cp312-cpu", "cp312-cu128", "--json", cwd=project.directory)
    changes = {change["key"]: change for change in json.loads(result.stdout)["changes"]}
    assert changes["build.defines.KIND"]["after"] == "cuda-12.8"
    assert changes["GPU flags"]["added"] == ["-gencode=arch=compute_80,code=sm_80"]
    assert "cuda-version 12.8.*" in changes["libraries packages"]["added"]
    assert "compiler packages" not in changes
    assert "Did you mean cp312-cpu?" in project.run_command("diff", "cp312-cpu", "cp312-cp").stderr


def test_base_diff_lists_added_removed_and_changed(project):
    project.write_cmake_project({}).write_config(MATRIX).commit_all()
    assert run_diff(project, "--base", "HEAD", "--expect", "nothing")["changed"] == []
    project.write_config('matrix.accel = ["cpu", "cuda-13.0"]\nbuild.args = ["-Wdev"]')
    report = run_diff(project, "--base", "HEAD", "--expect", "*-cu1*", status=1)
    assert (report["added"], report["removed"]) == (["cp312-cu130"], ["cp312-cu128"])
    assert report["changed"][0]["changes"][0]["added"] == ["-Wdev"]
    assert report["unexpected"] == ["cp312-cpu"]
    assert run_diff(project, "--base", "HEAD", "--only", "*-cu128")["removed"] == ["cp312-cu128"]
    assert run_git(project.directory, "status", "--porcelain") == " M manybuild.toml\n"


def test_base_diff_in_subdirectory_with_external_config(project):
    subproject = Project(project.directory / "python").write_files({"setup.py": ""})
    text = 'matrix = { python = ["3.12"], torch = ["2.6.0"] }\ntoolchain.torch-index = "wheels"\n'
    project.write_files({"ci/matrix.toml": text}).commit_all().write_files(
        {"ci/matrix.toml": text + "build.jobs = 3"}
    )
    (variant_changes,) = run_diff(
        subproject, "--base", "HEAD", "--config", project.directory / "ci/matrix.toml"
    )["changed"]
    assert [change["key"] for change in variant_changes["changes"]] == ["build.jobs"]


def test_markdown_escapes_values(project):
    project.write_config().commit_all().write_config('build.env.X = "@all | <b>`x`</b>"')
    text = project.run_command("diff", "--base", "HEAD", "--markdown").stdout
    assert '| `build.env.X` |  | `` "@all \\| <b>`x`</b>" `` |' in text


@pytest.mark.parametrize(
    "arguments", [["--base", "nothing"], ["--base=--all"], [], ["a", "b", "c"]]
)
def test_bad_usage(project, arguments):
    result = project.write_config().commit_all().run_command("diff", *arguments)
    assert (result.returncode, result.stderr[:7]) == (2, "error: ")


letters = st.sampled_from("abc")
descriptions = st.dictionaries(letters, letters | st.lists(letters, min_size=1).map(tuple))


@given(descriptions, descriptions)
def test_diff_reports_exactly_the_differing_keys(before, after):
    differing_keys = {key for key in {*before, *after} if before.get(key) != after.get(key)}
    assert {change.key for change in diff_descriptions(before, after)} == differing_keys
