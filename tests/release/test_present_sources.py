"""`publish` accepts only artifacts built from the project's current sources and version."""

import shutil

import pytest
from support.projects import run_git, run_manybuild
from support.releases import collect_file_statuses, edit_manifest


@pytest.mark.parametrize("name", ["a.h", "untracked.h"])
def test_edit_after_build_makes_release_stale(release_project, name):
    release_project.project.write_files({"a.h": "old"}).commit_all()
    release_project.write_release()
    release_project.project.write_files({name: "new"})
    error_text = release_project.get_rejection_text("--check", "--allow-dirty")
    assert error_text.startswith("release-stale: ")
    assert error_text.endswith(f"with uncommitted changes in {name}")


def test_dirty_build_requires_allow_dirty(release_project):
    release_project.project.commit_all().write_files({"new.h": ""})
    wheels = release_project.write_release()
    expected = "release-dirty: cp312-cpu, cp312-cu128: built with uncommitted changes in new.h"
    assert release_project.get_rejection_text("--check", "--allow-mixed-sources") == expected
    result = release_project.publish_as_json("--check", "--allow-dirty")
    assert (result["dirty"], result["modified_files"]) == (True, ["new.h"])

    for wheel in wheels:  # The checkout shows the change even if a manifest does not.
        edit_manifest(
            wheel, lambda manifest: manifest["sources"].update(dirty=False, modified_files=[])
        )
    assert release_project.get_rejection_text() == expected


def test_discarded_edit_with_higher_version_not_published(release_project):
    release_project.project.write_files({"a.h": "old"}).commit_all().write_files(
        {"a.h": "experiment"}
    )
    release_project.write_release("1.1.dev0")
    release_project.project.write_files({"a.h": "old"})
    assert release_project.get_rejection_text("--check", "--allow-dirty").startswith(
        "release-stale"
    )
    release_project.write_release("1.0")
    assert release_project.publish_as_json("--check")["version"] == "1.0"


def test_mixed_sources_require_flag(release_project, tmp_path):
    for accel in ("cpu", "cu128"):
        release_project.project.write_files({"a.h": accel}).commit_all()
        release_project.write_release(only=[f"*{accel}"], output_directory=tmp_path / accel)
    release_project.run_index("--merge", tmp_path / "cpu", tmp_path / "cu128")
    assert release_project.get_rejection_text().startswith(
        "release-incomplete: cp312-cpu: built as version 1.0"
    )
    assert release_project.publish_as_json("--check", "--allow-mixed-sources")["mixed_sources"]
    release_project.project.commit_all()
    assert release_project.get_rejection_text("--check", "--allow-mixed-sources").startswith(
        "release-stale"
    )


def test_dynamic_version_must_match_current_tags(release_project):
    run_git(release_project.project.commit_all().directory, "tag", "v2.0")
    release_project.write_release("2.0")
    run_git(release_project.project.directory, "tag", "--delete", "v2.0")
    assert "the git tags" in release_project.get_rejection_text()
    release_project.write_release("1.1")
    run_git(release_project.project.directory, "tag", "tiny-v1.1")
    assert release_project.publish_as_json("--check")["version"] == "1.1"


def test_project_without_git_publishes_until_edited(release_project):
    first_wheel, _ = release_project.write_release()
    (site := release_project.project.directory / "site").mkdir()
    shutil.copy(first_wheel, site)  # As an interrupted upload leaves it.
    assert collect_file_statuses(release_project.publish_as_json("--to", site)) == {
        "already there",
        "uploaded",
    }
    assert not release_project.publish_as_json("--check")["mixed_sources"]
    release_project.project.write_files({"a.h": ""})
    assert release_project.get_rejection_text().startswith("release-stale")


def test_sdist_must_match_built_sources(release_project, tmp_path):
    def check_release():
        sdist = shutil.make_archive(tmp_path / "tiny", "gztar", tmp_path, "my project")
        return run_manybuild("publish", release_project.dist, "--project", sdist, "--check")

    release_project.write_release()
    assert check_release().returncode == 0
    release_project.project.write_files({"a.h": ""})
    assert "release-stale" in check_release().stdout


def test_url_must_match_built_commit(release_project):
    run_git(release_project.project.commit_all().directory, "tag", "v1.0")
    release_project.write_release()
    url = release_project.project.write_files({"a.h": ""}).commit_all().directory.as_uri()
    assert (
        release_project.publish_as_json("--check", "--project", f"{url}@v1.0")["version"] == "1.0"
    )
    assert release_project.get_rejection_text("--check", "--project", url).startswith(
        "release-stale"
    )
