"""The effect of a rebuild on the manifests of previous builds."""

import json

import msgspec
import pytest
from support import releases
from support.projects import run_manybuild

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.supersession import ArtifactOrigin, find_superseded

PLATFORM = "manylinux_2_28_x86_64"


def test_rebuild_with_other_tags_removes_previous_manifest(project_with_toolchains):
    project = project_with_toolchains
    options = 'options={"bdist_wheel": {"py_limited_api": "cp312"}}'
    first_wheel = project.write_setuptools_project().write_config().build_single_variant().wheel
    project.write_setuptools_project(
        extension='py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x030C0000")]',
        setup=options,
    )
    second_wheel = project.build_single_variant().wheel
    assert second_wheel != first_wheel
    assert [path.name for path in first_wheel.parent.glob("*.json")] == [
        f"{second_wheel.name}.manifest.json"
    ]


def test_dirty_flag_updated_for_up_to_date_wheel(project_with_toolchains):
    project = project_with_toolchains
    project.write_setuptools_project().write_config().commit_all().write_files(
        {"manybuild.times": ""}
    )
    variant = project.build_single_variant()
    assert variant.manifest["sources"]["modified_files"] == ["manybuild.times"]
    assert "differ from the commit in manybuild.times" in variant.log
    assert "release-dirty" in run_manybuild("publish", variant.wheel.parent, "--check").stdout

    (project.directory / "manybuild.times").unlink()
    assert project.build_single_variant()["status"] == "up-to-date"
    assert run_manybuild("publish", variant.wheel.parent, "--check").returncode == 0


def test_archive_rebuilt_when_dirty_flag_changes(project_with_toolchains, tmp_path):
    project = project_with_toolchains
    cmake_lists = "cmake_minimum_required(VERSION 3.26)\nproject(tiny VERSION 1.0 LANGUAGES NONE)\n"
    install_rule = "install(FILES a.h DESTINATION include)"
    project.write_files({"CMakeLists.txt": cmake_lists + install_rule, "a.h": ""})
    project.write_files({"manybuild.toml": 'package.version = "1.0"'}).commit_all()
    for is_dirty in (False, True):
        directory = project.build_single_variant().extract_archive(
            tmp_path / str(is_dirty), ".tar.gz"
        )
        assert json.loads((directory / "BUILD-INFO.json").read_text())["dirty"] == is_dirty
        project.write_files({"manybuild.times": ""})


@pytest.mark.parametrize(
    ("older_file", "newer_file", "is_superseded"),
    [
        (f"a-1-cp312-cp312-{PLATFORM}.whl", "a-1-py3-none-any.whl", True),
        (f"a-1-cp312-cp312-{PLATFORM}.whl", f"b-1-cp312-cp312-{PLATFORM}.whl", False),
        (f"a-1-cp312-cp312-{PLATFORM}.whl", f"a-1-{PLATFORM}.tar.gz", False),
        (f"a-1-cp312-{PLATFORM}.tar.gz", "a-1-manylinux_2_34_x86_64.tar.gz", True),
        (f"a-1-{PLATFORM}.tar.gz", f"a-1-{PLATFORM}.debug.tar.gz", False),
        (
            f"a-1-cp312-cp312-{PLATFORM}.debug.tar.gz",
            f"a-1-cp39-abi3-{PLATFORM}.debug.tar.gz",
            True,
        ),
        ("a-1-py312_0.conda", "a-1-abi3_0.conda", True),
        ("a-1-py312_0.conda", "a-1-py312_1.conda", False),
    ],
)
def test_supersession_requires_same_package_and_version(
    project, tmp_path, older_file, newer_file, is_superseded
):
    (wheel,) = releases.write_fake_release(project.write_config().directory, tmp_path / "dist")
    manifest = manifests.read_manifest(wheel.with_name(wheel.name + manifests.SUFFIX))
    origins = {}
    for creation_time, file in enumerate([older_file, newer_file]):
        artifact = msgspec.structs.replace(manifest.artifact, file=file)
        renamed_manifest = msgspec.structs.replace(
            manifest, artifact=artifact, created=creation_time
        )
        origins[file] = ArtifactOrigin.from_manifest(renamed_manifest)
    assert find_superseded(origins) == ({older_file: newer_file} if is_superseded else {})
