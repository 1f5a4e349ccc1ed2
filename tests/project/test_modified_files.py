"""Detection of modified files, and git's status in the build's copy of the sources."""

import hashlib
import os
import shutil

import pytest
from support.projects import Project, run_git

from manybuild.project import snapshot
from manybuild.project.locate import locate_project


@pytest.fixture
def checkout(project):
    project.write_files({"a.h": "old\n", "lib/b.h": "old\n"})
    (project.directory / "link").symlink_to("a.h")
    return project.commit_all()


def scan_project(project, name=None):
    return snapshot.scan_sources(
        locate_project(str(project.directory)), [project.directory / "dist"], name
    )


def get_modification_state(project):
    """Return the modified files, and whether a version computed in the copy is dirty."""
    source_snapshot, copy_directory = scan_project(project), project.directory.with_name("copy")
    snapshot.create_snapshot(source_snapshot, copy_directory)
    is_dirty = run_git(copy_directory, "describe", "--always", "--dirty").endswith("-dirty\n")
    assert is_dirty == bool(
        run_git(copy_directory, "status", "--porcelain", "--untracked-files=no")
    )
    return source_snapshot.modified_files, is_dirty


def run_git_commands(project, *commands):
    for command in commands:
        run_git(project.directory, *command.split())


def test_added_edited_and_deleted_files_are_listed(checkout):
    assert get_modification_state(checkout) == ([], False)
    name = os.fsdecode(b"new\xff\n.h")
    assert get_modification_state(checkout.write_files({name: ""})) == ([name], False)
    (checkout.write_files({"a.h": "new\n"}).directory / "lib/b.h").unlink()
    assert get_modification_state(checkout) == (["a.h", "lib/b.h", name], True)


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_edit_detected_despite_index_flag(checkout, flag):
    run_git_commands(checkout, f"update-index {flag} a.h")
    assert get_modification_state(checkout) == ([], False)
    assert get_modification_state(checkout.write_files({"a.h": "edited\n"})) == (["a.h"], True)


def test_edit_detected_despite_cached_stat_data(checkout):
    os.utime(path := checkout.directory / "a.h", (1, 1))
    run_git_commands(checkout, "config core.trustctime false", "update-index --refresh")
    path.write_text("new\n")
    os.utime(path, (1, 1))
    assert get_modification_state(checkout) == (["a.h"], True)


def test_staged_changes_that_were_reverted_are_clean(checkout):
    checkout.write_files({"a.h": "new\n", "added.h": ""})
    run_git_commands(checkout, "add --all", "rm --cached lib/b.h")
    assert get_modification_state(checkout) == (["a.h", "added.h"], True)
    (checkout.write_files({"a.h": "old\n"}).directory / "added.h").unlink()
    status = run_git(checkout.directory, "status", "--porcelain")
    assert get_modification_state(checkout) == ([], False)
    assert run_git(checkout.directory, "status", "--porcelain") == status


@pytest.mark.parametrize("option", ["--sparse-index", "--no-sparse-index"])
def test_sparse_checkout_is_dirty_and_keeps_its_version(checkout, option):
    run_git_commands(checkout, f"sparse-checkout set --cone {option} other")
    assert get_modification_state(checkout) == (["lib/b.h"], False)


def test_mode_change_detected_without_core_filemode(checkout):
    run_git_commands(checkout, "config core.filemode false")
    (checkout.directory / "a.h").chmod(0o755)
    assert scan_project(checkout).modified_files == ["a.h"]


def test_symlinks_are_compared_by_target(checkout, tmp_path):
    Project(tmp_path / "outside").write_files({"c.h": ""})
    targets = {"file": "../outside/c.h", "directory": "../outside", "dangling": "../missing"}
    for name, target in (targets | {"absolute": checkout.directory / "a.h"}).items():
        (checkout.directory / name).symlink_to(target)
    assert get_modification_state(checkout) == (["absolute", "directory", "file"], False)
    assert get_modification_state(checkout.commit_all()) == ([], False)
    (checkout.directory / "link").unlink()
    assert get_modification_state(checkout.write_files({"link": "a.h"})) == (["link"], True)


def test_line_endings_must_match_checkout(checkout):
    checkout.write_files({".gitattributes": "a.h eol=crlf\nlib/b.h text\n"}).commit_all()
    for name in ("a.h", "lib/b.h"):
        (checkout.directory / name).write_bytes(b"old\r\n")
    assert scan_project(checkout).modified_files == ["lib/b.h"]
    run_git_commands(checkout, "config core.autocrlf true")
    assert get_modification_state(checkout) == ([], False)


def test_filtered_file_must_match_checkout(checkout):
    for name, command in {"case.clean": "tr a-z A-Z", "case.smudge": "tr A-Z a-z"}.items():
        run_git(checkout.directory, "config", f"filter.{name}", command)
    checkout.write_files({".gitattributes": "c.h filter=case\n", "c.h": "text\n"}).commit_all()
    assert get_modification_state(checkout) == ([], False)
    assert get_modification_state(checkout.write_files({"c.h": "tExt\n"})) == (["c.h"], True)


def test_lfs_file_is_compared_with_its_pointer(checkout):
    sha256 = hashlib.sha256(b"data").hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize 4\n"
    checkout.write_files({".gitattributes": "*.bin filter=lfs\n", "a.bin": pointer}).commit_all()
    assert get_modification_state(checkout.write_files({"a.bin": "data"})) == ([], False)
    assert get_modification_state(checkout.write_files({"a.bin": "edit"})) == (["a.bin"], True)


def test_locally_ignored_files_are_neither_built_nor_modified(checkout, tmp_path):
    (tmp_path / "ignore").write_text("global.h\n")
    run_git(checkout.directory, "config", "core.excludesfile", tmp_path / "ignore")
    run_git_commands(checkout, "config status.showUntrackedFiles no")
    checkout.write_files({".git/info/exclude": "local.h\na.h\n", "local.h": "", "global.h": ""})
    assert {"local.h", "global.h"}.isdisjoint(scan_project(checkout).files)
    assert get_modification_state(checkout.write_files({"a.h": "", "new.h": ""})) == (
        ["a.h", "new.h"],
        True,
    )


def test_submodule_compared_despite_ignore_setting(checkout, tmp_path):
    library = Project(tmp_path / "library").write_files({"c.h": "old"}).commit_all()
    run_git(checkout.directory, "submodule", "add", library.directory, "vendor")
    assert get_modification_state(checkout.commit_all()) == ([], False)
    run_git_commands(checkout, "config submodule.vendor.ignore all")
    checkout.write_files({"vendor/c.h": "new", "vendor/d.h": ""})
    assert get_modification_state(checkout) == (["vendor/c.h", "vendor/d.h"], True)
    Project(checkout.directory / "vendor").commit_all()
    assert get_modification_state(checkout) == (["vendor"], True)
    run_git_commands(checkout, "submodule deinit --force vendor")
    assert get_modification_state(checkout) == ([], False)
    assert scan_project(checkout.write_files({"vendor/c.h": ""})).modified_files == ["vendor/c.h"]


def test_sha256_repository_is_clean(project):
    run_git_commands(project, "init --object-format=sha256")
    assert get_modification_state(project.write_files({"a.h": "old"}).commit_all()) == ([], False)


def test_tracked_files_in_output_directory_are_sources(checkout):
    tracked_files = {"dist/.gitkeep", "dist/model.tar.gz", "dist/logs/sample.log"}
    checkout.write_files(dict.fromkeys(tracked_files, "")).commit_all().write_files(
        {"dist/a.whl": ""}
    )
    assert {
        name for name in scan_project(checkout).files if name.startswith("dist")
    } == tracked_files
    assert get_modification_state(checkout) == ([], False)
    assert get_modification_state(checkout.write_files({"dist/model.tar.gz": "new"})) == (
        ["dist/model.tar.gz"],
        True,
    )


def test_committed_outputs_are_not_sources(checkout):
    outputs = ["dist/a.whl", "dist/a.whl.manifest.json", "dist/logs/a.log"]
    checkout.write_files(dict.fromkeys([*outputs, "dist/README"], "")).commit_all()
    checkout.write_files(dict.fromkeys(outputs, "rebuilt"))
    assert [name for name in scan_project(checkout).files if "dist" in name] == ["dist/README"]
    assert get_modification_state(checkout) == ([], False)


@pytest.mark.parametrize("has_git", [True, False])
def test_other_output_directories_are_not_sources(checkout, has_git):
    if not has_git:
        shutil.rmtree(checkout.directory / ".git")
    digest = scan_project(checkout, "tiny").digest
    checkout.write_files(
        {"shards/1/logs/_matrix.json": '{"project": "tiny"}', "shards/1/a.whl": ""}
    )
    checkout.write_files({"site/.manybuild-memo.json": "", "site/simple/index.html": ""})
    assert scan_project(checkout, "tiny").digest == digest
    assert "shards/1/a.whl" in scan_project(checkout, "another").files
