import hashlib
import json
import os
import re
import shutil
import zipfile

import pytest
from support.installers import install_from_index, serve_directory
from support.projects import run_manybuild
from support.releases import edit_manifest, snapshot_directory

ALL_OUTPUTS_CONFIG = (
    'matrix.accel = ["cpu", "cuda-12.8"]\npackage.outputs = ["wheel", "conda", "archive"]'
)


def list_indexed_files(directory):
    """Return the file names on all index pages and conda channels in `directory`."""
    pages = [json.loads(path.read_text()) for path in directory.rglob("simple/*/index.json")]
    channels = [json.loads(path.read_text()) for path in directory.glob("conda/*/repodata.json")]
    wheels = {entry["filename"] for page in pages for entry in page["files"]}
    return wheels | {name for channel in channels for name in channel["packages.conda"]}


@pytest.mark.parametrize("tool", ["pip", "uv"])
@pytest.mark.parametrize("page", ["tiny/", "tiny/index.json"])
def test_installer_selects_newest_compatible_wheel(release_project, tmp_path, tool, page):
    release_project.write_config(python=("3.12", "3.13"))
    release_project.write_release("1.9")
    release_project.write_release("1.10", headers="Requires-Python: >=3.10, <4\n")
    release_project.write_release("2.0", headers="Requires-Python: >=3.14\n")
    release_project.run_index()
    with serve_directory(release_project.dist, negotiate=page.endswith("json")) as (url, requests):
        target = install_from_index(tool, f"{url}/cpu/simple/", "tiny", tmp_path / "to", "3.13")
    assert "'cp313-cpu'  # 1.10" in (target / "tiny.py").read_text()
    wheel = "/tiny-1.10%2Bcpu-cp313-cp313-manylinux_2_28_x86_64.whl"
    assert set(requests) == {f"/cpu/simple/{page}", wheel, f"{wheel}.metadata"}


def test_pages_have_wheel_and_metadata_hashes(release_project):
    wheel, _ = release_project.write_release(headers='Requires-Python: >=3.9,"<b>\n')
    release_project.run_index()
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read("tiny-1.0+cpu.dist-info/METADATA")
    assert wheel.with_name(f"{wheel.name}.metadata").read_bytes() == metadata
    directory = release_project.dist / "cpu/simple/tiny"
    page = json.loads((directory / "index.json").read_text())
    assert (page["meta"]["api-version"], page["versions"]) == ("1.1", ["1.0+cpu"])
    (entry,) = page["files"]
    assert entry["hashes"] == {"sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()}
    assert entry["core-metadata"] == {"sha256": hashlib.sha256(metadata).hexdigest()}
    assert entry["size"] == wheel.stat().st_size
    html = (directory / "index.html").read_text()
    assert f'#sha256={entry["hashes"]["sha256"]}"' in html
    assert 'data-requires-python="&gt;=3.9,&quot;&lt;b&gt;"' in html


@pytest.mark.parametrize(
    ("setting", "directories"),
    [
        ("", ["cpu/simple/tiny", "cu128/simple/tiny"]),
        ('package.default = { accel = "cpu" }', ["cu128/simple/tiny", "simple/tiny"]),
        ('package.naming = "suffix"', ["simple/tiny-cpu", "simple/tiny-cu128"]),
    ],
)
def test_separate_index_per_local_label(release_project, setting, directories):
    release_project.write_config(f'matrix.accel = ["cpu", "cuda-12.8"]\n{setting}').write_release()
    result = release_project.run_index()
    project_directories = sorted(
        path.parent for path in release_project.dist.rglob("simple/*/index.html")
    )
    assert project_directories == [release_project.dist / directory for directory in directories]
    assert {index["path"] for index in result["indexes"]} == {
        str(path.parent) for path in project_directories
    }


def test_reindex_lists_only_artifacts_with_valid_manifest(release_project):
    release_project.write_config(ALL_OUTPUTS_CONFIG, python=("3.12", "3.13"))
    files = release_project.write_release()
    wheels = [path for path in files if path.suffix == ".whl"]
    conda_packages = [path for path in files if path.suffix == ".conda"]
    release_project.run_index()
    assert list_indexed_files(release_project.dist) == {
        path.name for path in wheels + conda_packages
    }

    original_status = wheels[1].stat()  # Same size and mtime, but different content.
    wheels[1].write_bytes(wheels[1].read_bytes().replace(b"variant", b"VARIANT"))
    os.utime(wheels[1], ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    wheels[3].with_name(f"{wheels[3].name}.manifest.json").write_text("{")
    wheels[2].unlink()
    conda_packages[0].with_name(f"{conda_packages[0].name}.manifest.json").unlink()
    assert {
        entry["file"]: entry["reason"] for entry in release_project.run_index()["left_out"]
    } == {
        wheels[1].name: "its size or SHA-256 does not match its manifest",
        wheels[3].name: "its manifest is corrupted",
        wheels[2].name: "the file is missing",
        conda_packages[0].name: "it has no manifest",
    }
    assert list_indexed_files(release_project.dist) == {
        path.name for path in [wheels[0], *conda_packages[1:]]
    }
    assert not (release_project.dist / "cu128").exists()


def test_index_is_idempotent_and_tracks_rebuilds(release_project):
    release_project.write_config(ALL_OUTPUTS_CONFIG).write_release()
    release_project.run_index()
    previous_state = snapshot_directory(release_project.dist)
    release_project.run_index()
    assert snapshot_directory(release_project.dist) == previous_state

    rebuilt_files = release_project.write_release(
        output_directory=release_project.site, salt="again", headers="Summary: again\n"
    )
    for path in release_project.site.iterdir():
        path.replace(release_project.dist / path.name)
    release_project.run_index()
    assert "again" in (release_project.dist / f"{rebuilt_files[0].name}.metadata").read_text()
    channel, name = release_project.dist / "conda/linux-64", rebuilt_files[1].name
    record = json.loads((channel / "repodata.json").read_text())["packages.conda"][name]
    assert (channel / name).read_bytes() == (release_project.dist / name).read_bytes()
    assert record["sha256"] == hashlib.sha256((channel / name).read_bytes()).hexdigest()
    assert record["md5"] == hashlib.md5((channel / name).read_bytes()).hexdigest()


def test_indexed_directories_merge_by_copying(release_project, tmp_path):
    names = set()
    for glob in ("*cpu", "*cu128"):
        names |= {
            path.name
            for path in release_project.write_release(
                only=[glob], output_directory=tmp_path / glob[1:]
            )
        }
        assert run_manybuild("index", tmp_path / glob[1:]).returncode == 0
        shutil.copytree(tmp_path / glob[1:], release_project.dist, dirs_exist_ok=True)
    release_project.run_index()
    assert list_indexed_files(release_project.dist) == names


def test_merge_keeps_gpu_result_and_rejects_conflict(release_project, tmp_path):
    release_project.write_config('matrix.accel = ["cpu", "cuda-12.8"]\ntest.gpu-command = "true"')
    release_project.write_release(only=["*cpu"], output_directory=tmp_path / "a")
    release_project.write_release(only=["*cu128"], output_directory=tmp_path / "b")
    (tested_wheel,) = release_project.write_release(
        only=["*cu128"], output_directory=tmp_path / "gpu"
    )
    edit_manifest(tested_wheel, lambda manifest: manifest["tests"][-1].update(result="passed"))
    release_project.run_index("--merge", *(tmp_path / name for name in ("a", "b", "gpu", "b")))
    assert release_project.publish_as_json("--check")["gpu_tests"] == {"cp312-cu128": "passed"}

    release_project.write_release(output_directory=tmp_path / "c", salt="other")
    release_project.write_release("2.0", output_directory=tmp_path / "c")
    previous_state = snapshot_directory(release_project.dist)
    assert "the same name and different content" in release_project.run_index(
        "--merge", tmp_path / "c", status=1
    )
    assert snapshot_directory(release_project.dist) == previous_state


def test_merge_replaces_corrupted_but_not_published_files(release_project):
    wheel, *_ = release_project.write_config(ALL_OUTPUTS_CONFIG).write_release()
    release_project.publish_as_json("--to", release_project.site)
    shutil.copytree(
        release_project.dist, other_directory := release_project.dist.with_name("other")
    )
    wheel.write_text("cut short")
    for mtime, directory in enumerate([release_project.dist, other_directory]):
        (directory / "logs").mkdir()
        (directory / "logs/cp312-cpu.log").write_text(directory.name)
        os.utime(directory / "logs/cp312-cpu.log", (mtime, mtime))
    assert release_project.run_index("--merge", other_directory)["left_out"] == []
    assert (release_project.dist / "logs/cp312-cpu.log").read_text() == "other"

    release_project.write_release(salt="other", fresh=True)
    previous_state = snapshot_directory(release_project.site)
    result = run_manybuild("index", release_project.site, "--merge", release_project.dist)
    assert (result.returncode, "different content" in result.stderr) == (1, True)
    assert snapshot_directory(release_project.site) == previous_state


def test_merged_wheel_supersedes_same_version_with_other_tags(release_project, tmp_path):
    previous_version = release_project.write_release("0.9")
    old_cpu, old_cuda = release_project.write_release()
    release_project.run_index()
    release_project.project.write_files({"a.h": ""})
    (new_cpu,) = release_project.write_release(
        only=["*cpu"], abi="abi3", output_directory=tmp_path / "shard"
    )
    expected = {path.name for path in (*previous_version, old_cuda, new_cpu)}
    for arguments in (["--merge", tmp_path / "shard"], []):  # The second run reads the scan cache.
        assert release_project.run_index(*arguments)["left_out"] == [
            {"file": old_cpu.name, "reason": f"it is superseded by {new_cpu.name}"}
        ]
        assert list_indexed_files(release_project.dist) == expected


def test_clean_build_supersedes_discarded_edit(release_project):
    release_project.project.commit_all().write_files({"a.h": ""})
    release_project.write_release("2.0")
    (release_project.project.directory / "a.h").unlink()
    wheels = release_project.write_release("1.0")
    release_project.run_index()
    assert list_indexed_files(release_project.dist) == {path.name for path in wheels}


def test_merge_keeps_newer_manifest_for_identical_bytes(release_project, tmp_path):
    release_project.write_release()
    release_project.project.write_files({"README": ""})
    release_project.write_release(output_directory=tmp_path / "shard")
    release_project.run_index("--merge", tmp_path / "shard")
    assert release_project.publish_as_json("--check")["version"] == "1.0"


def test_path_traversal_in_label_rejected(release_project):
    wheel, valid_wheel = release_project.write_release()
    edit_manifest(wheel, lambda manifest: manifest["recipe"].update(label="../outside"))
    assert [entry["file"] for entry in release_project.run_index()["left_out"]] == [wheel.name]
    assert list_indexed_files(release_project.dist.parent) == {valid_wheel.name}


@pytest.mark.parametrize("suffix", [".conda", ".whl"])
@pytest.mark.parametrize("corruption", ["not a zip", "invalid member data"])
def test_malformed_artifact_with_matching_hash_is_reported(release_project, suffix, corruption):
    files = release_project.write_config(ALL_OUTPUTS_CONFIG).write_release()
    path = next(path for path in files if path.suffix == suffix)
    if corruption == "not a zip":
        content = b"not a zip"
    else:  # Declare each stored member as deflated, in its local and central headers.
        pattern = rb"(PK\x03\x04.{4}|PK\x01\x02.{6})\0"
        content = re.sub(pattern, b"\\1\x08", path.read_bytes(), flags=re.DOTALL)
    path.write_bytes(content)
    record = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}
    edit_manifest(path, lambda manifest: manifest["artifact"].update(record))

    (exclusion,) = release_project.run_index()["left_out"]
    assert exclusion["file"] == path.name
    assert exclusion["reason"].startswith("it cannot be read")
    assert f"{path.name}: it cannot be read" in release_project.get_rejection_text()


def test_foreign_page_not_overwritten(release_project):
    release_project.write_release()
    (page := release_project.dist / "cpu/simple/index.html").parent.mkdir(parents=True)
    page.write_text("<a href='theirs/'>theirs</a>")
    previous_state = snapshot_directory(release_project.dist)
    assert "cpu/simple/index.html was not written by manybuild" in release_project.run_index(
        status=2
    )
    assert snapshot_directory(release_project.dist) == previous_state


def test_directory_without_artifacts_is_error(release_project):
    assert "is not a directory" in release_project.run_index(status=2)
    release_project.write_release(output_directory=release_project.dist / "shard-1")
    result = run_manybuild("index", release_project.dist)
    assert (result.returncode, "--merge" in result.stderr) == (1, True)
