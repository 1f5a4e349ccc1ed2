import io
import json
import tarfile

from support.projects import run_git, run_manybuild


def plan_variant_ids(*arguments):
    result = run_manybuild("plan", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return [variant["id"] for variant in json.loads(result.stdout)["variants"]]


def test_git_url_with_ref_and_subdirectory(project):
    project.write_config(python=["3.11"]).commit_all()
    run_git(project.directory, "tag", "v1")
    first_commit = run_git(project.directory, "rev-parse", "--short", "HEAD").strip()
    project.write_files({"sub/setup.py": "", "sub/manybuild.toml": 'matrix.python = ["3.14"]'})
    project.write_config(python=["3.12"]).commit_all()
    url = project.directory.as_uri()

    assert plan_variant_ids(url) == ["cp312"]
    assert (
        plan_variant_ids(f"git+{url}@v1") == plan_variant_ids(f"{url}@{first_commit}") == ["cp311"]
    )
    assert plan_variant_ids(f"{url}#subdirectory=sub") == ["cp314"]
    project.write_config(python=["3.13"]).commit_all()
    assert plan_variant_ids(url) == ["cp313"]


def test_sdist_project(project, tmp_path):
    project.write_files({"PKG-INFO": "Requires-Python: ==3.14.*\n"})
    with tarfile.open(tmp_path / "tiny-1.0.tar.gz", "w:gz") as tar:
        tar.add(project.directory, "tiny-1.0")
    assert plan_variant_ids(tmp_path / "tiny-1.0.tar.gz") == ["cp314"]


def test_sdist_path_traversal_is_rejected(tmp_path):
    with tarfile.open(tmp_path / "bad.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../../escaped"), io.BytesIO())
    result = run_manybuild("plan", tmp_path / "bad.tar.gz")
    assert (result.returncode, "not a valid archive" in result.stderr) == (2, True)
    assert not (tmp_path / "escaped").exists()


def test_missing_or_empty_project_is_rejected(tmp_path):
    assert "does not exist" in run_manybuild("plan", tmp_path / "absent").stderr
    assert run_manybuild("plan", tmp_path).returncode == 2
