import json
import shutil

import pytest
from support.projects import run_manybuild


def test_init_then_build_produces_tested_wheel(project_with_toolchains):
    options = """
        [tool.cibuildwheel]
        build = "cp312-*"
        environment = { CPPFLAGS = "-DANSWER=7" }
        before-build = "cp core.in core.c"
        test-command = "python {project}/check.py"
    """
    files = {
        "pyproject.toml": options,
        "core.in": "int answer(void) { return ANSWER; }\n",
        "check.py": "import tiny; print(f'answer={tiny.answer()}')",
    }
    assert (
        project_with_toolchains.write_setuptools_project("")
        .write_files(files)
        .run_command("init")
        .returncode
        == 0
    )
    assert project_with_toolchains.build_single_variant().answer == 7


def test_init_does_not_execute_project(project):
    project.write_files({"setup.py": f"open({str(project.directory / 'ran')!r}, 'w')"})
    result = json.loads(project.run_command("init", "--json").stdout)
    assert result["text"] == (project.directory / "manybuild.toml").read_text()
    assert result["variants"] == [variant["id"] for variant in project.run_plan()["variants"]]
    assert not (project.directory / "ran").exists()


@pytest.mark.parametrize(
    "files", [{"manybuild.toml": "not even TOML"}, {"pyproject.toml": "[tool.manybuild]\n"}]
)
def test_init_never_overwrites_config(project, files):
    def read_contents():
        return {path.name: path.read_text() for path in project.directory.iterdir()}

    project.write_files(files)
    original_contents = read_contents()
    result = project.run_command("init")
    assert (result.returncode, "--dry-run" in result.stderr) == (2, True)
    assert "[matrix]" in project.run_command("init", "--dry-run").stdout
    assert read_contents() == original_contents


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_sdist_or_git_url_requires_config_option(project, tmp_path, kind):
    project.write_setuptools_project(setup='python_requires="==3.12.*"').commit_all()
    source = f"git+{project.directory.as_uri()}"
    if kind == "sdist":
        source = shutil.make_archive(
            tmp_path / "tiny-1.0", "gztar", tmp_path, project.directory.name
        )
    failed_result = run_manybuild("init", source, cwd=tmp_path)
    assert (failed_result.returncode, "--config FILE" in failed_result.stderr) == (2, True)
    successful_result = run_manybuild("init", source, "--config", "tiny.toml", cwd=tmp_path)
    assert successful_result.stderr.endswith(" --config tiny.toml\n")
    assert 'python = ["3.12"]' in (tmp_path / "tiny.toml").read_text()


def test_init_suggests_subdirectory_with_build_files(project):
    (project.directory / "pyproject.toml").unlink()
    result = project.write_files({"python/setup.py": ""}).run_command("init")
    assert result.returncode == 2
    assert f"Did you mean {project.directory}/python?" in result.stderr
    assert not (project.directory / "manybuild.toml").exists()
