import os

from support.projects import Project, run_git

from manybuild.project import snapshot
from manybuild.project.locate import locate_project


def scan_and_copy(directory, target):
    source_snapshot = snapshot.scan_sources(
        locate_project(str(directory)), excluded_directories=[directory / "dist"]
    )
    snapshot.create_snapshot(source_snapshot, target)
    return source_snapshot


def test_copy_includes_edits_and_submodules_but_not_ignored_files(project, tmp_path):
    library = Project(tmp_path / "library").write_files({"lib.h": "old"}).commit_all()
    project.write_files({".gitignore": "*.o", "a.h": "old", "gone.h": ""}).commit_all()
    run_git(project.directory, "submodule", "add", library.directory, "vendor")
    project.commit_all().write_files(
        {"a.h": "new", "vendor/lib.h": "new", "é b.h": "", "x.o": "", "dist/old.whl": ""}
    )
    (project.directory / "gone.h").unlink()

    copy_directory = tmp_path / "copy"
    source_snapshot = scan_and_copy(project.directory, copy_directory)

    expected = {".gitignore", ".gitmodules", "pyproject.toml", "a.h", "é b.h", "vendor/lib.h"}
    assert set(source_snapshot.files) == expected
    assert (
        (copy_directory / "a.h").read_text()
        == (copy_directory / "vendor/lib.h").read_text()
        == "new"
    )
    assert run_git(copy_directory / "vendor", "rev-parse", "HEAD") == run_git(
        library.directory, "rev-parse", "HEAD"
    )


def test_copy_keeps_git_tags_and_drops_credentials(project, tmp_path):
    project.commit_all()
    run_git(project.directory, "tag", "--annotate", "--message=release", "v1.0")
    run_git(project.directory, "remote", "add", "origin", "https://me:hunter2@example.invalid/x")
    run_git(project.directory, "config", "http.extraheader", "AUTHORIZATION: hunter2")
    run_git(project.directory, "worktree", "add", "--detach", tmp_path / "worktree")

    for directory in (project.directory, tmp_path / "worktree"):
        copy_directory = tmp_path / "copy"
        scan_and_copy(directory, copy_directory)
        assert run_git(copy_directory, "describe", "--dirty") == "v1.0\n"
        assert not any(
            b"hunter2" in f.read_bytes() for f in copy_directory.rglob("*") if f.is_file()
        )


def test_subdirectory_package_includes_entire_checkout(project, tmp_path):
    project.write_files({"python/setup.py": "", "core.h": ""}).commit_all()
    source_snapshot = scan_and_copy(project.directory / "python", tmp_path / "copy")
    assert str(source_snapshot.subdirectory) == "python"
    assert "core.h" in source_snapshot.files


def test_ignored_directory_in_checkout_is_standalone(project, tmp_path):
    project.write_files({".gitignore": "unpacked"}).commit_all().write_files(
        {"unpacked/setup.py": ""}
    )
    source_snapshot = scan_and_copy(project.directory / "unpacked", tmp_path / "copy")
    assert (list(source_snapshot.files), source_snapshot.head) == (["setup.py"], None)


def test_unpacked_sdist_with_stale_git_files(project, tmp_path):
    stale_git_files = {
        ".git": "gitdir: /gone",
        "a/.git": "gitdir: ../.git/modules/a",
        "b/.git/config": "",
    }
    project.write_files({"PKG-INFO": "", "a/a.h": "", "b/b.h": ""} | stale_git_files)
    source_snapshot = scan_and_copy(project.directory, tmp_path / "copy")
    assert set(source_snapshot.files) == {"PKG-INFO", "pyproject.toml", "a/a.h", "b/b.h"}


def test_no_symlink_points_outside_copy(project, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/a.h").write_text("one")
    (project.directory / "out").symlink_to(tmp_path / "outside")
    (project.directory / "in").symlink_to(project.directory / "pyproject.toml")

    previous_snapshot = scan_and_copy(project.directory, tmp_path / "copy")

    assert not (tmp_path / "copy/out").is_symlink()
    assert os.readlink(tmp_path / "copy/in") == "pyproject.toml"
    (tmp_path / "outside/a.h").write_text("two")
    assert scan_and_copy(project.directory, tmp_path / "copy").digest != previous_snapshot.digest
