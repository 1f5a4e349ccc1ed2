import shutil

import pytest
from support.projects import run_manybuild
from support.releases import edit_manifest

ACCEL_MATRIX = 'matrix.accel = ["cpu", "cuda-12.8"]\n'


def test_missing_variant_aborts_release_unless_deselected(release_project):
    release_project.write_release(only=["*cpu"])
    error_text = release_project.get_rejection_text("--to", release_project.site)
    assert error_text == "release-incomplete: cp312-cu128: no artifact with a manifest"
    assert not release_project.site.exists()
    assert release_project.publish_as_json("--check", "--only", "*cpu")["variants"] == ["cp312-cpu"]


def test_default_project_is_dist_parent_or_cwd(release_project, tmp_path):
    release_project.write_release(output_directory=release_project.project.directory / "dist")
    assert run_manybuild("publish", "my project/dist", "--check", cwd=tmp_path).returncode == 0
    release_project.write_release()
    assert (
        run_manybuild(
            "publish", release_project.dist, "--check", cwd=release_project.project.directory
        ).returncode
        == 0
    )
    result = run_manybuild("publish", release_project.dist, "--check", cwd=tmp_path)
    assert (result.returncode, "--project" in result.stderr) == (2, True)


def test_missing_output_and_modified_file_reported(release_project):
    files = release_project.write_config(
        ACCEL_MATRIX + 'package.outputs = ["wheel", "conda", "archive"]'
    ).write_release()
    assert release_project.publish_as_json("--check")["version"] == "1.0"
    files[1].with_name(f"{files[1].name}.manifest.json").unlink()
    files[5].write_text(files[5].read_text().upper())
    assert release_project.get_rejection_text().splitlines() == [
        f"release-incomplete: cp312-cpu: {files[1].name} has no manifest from the same build",
        f"manifest-mismatch: {files[5].name}: its size or SHA-256 does not match its manifest",
    ]


def test_variant_from_outdated_recipe_rejected(release_project):
    release_project.write_release()
    release_project.write_config(
        ACCEL_MATRIX + '[[rule]]\nwhen = { accel = "cuda" }\nbuild.gpu-archs = ["9.0"]'
    )
    assert release_project.get_rejection_text().endswith(
        "cp312-cu128: built with settings that differ from the configuration (build.gpu-archs)"
    )


def test_older_version_excluded_from_release(release_project):
    older_wheels = release_project.write_release("1.9")
    release_project.write_release("1.10", only=["*cpu"])
    assert "cp312-cu128: built as version 1.9" in release_project.get_rejection_text()
    release_project.write_release("1.10")
    result = release_project.publish_as_json("--check")
    assert (result["version"], result["left_out"]) == ("1.10", [path.name for path in older_wheels])


def test_all_artifacts_must_match_current_commit(release_project):
    release_project.project.commit_all()
    release_project.write_release()
    release_project.project.commit_all()
    assert release_project.get_rejection_text().startswith(
        "release-stale: the artifacts were built from version 1.0, commit"
    )
    release_project.write_release(only=["*cpu"])
    assert "cp312-cu128: built as version 1.0, commit" in release_project.get_rejection_text()
    wheel, _ = release_project.write_release()
    assert not release_project.publish_as_json("--check")["dirty"]
    edit_manifest(wheel, lambda manifest: manifest["sources"].update(dirty=True))
    assert (
        release_project.get_rejection_text()
        == "release-dirty: cp312-cpu: built with uncommitted changes"
    )


def test_version_must_match_declared_version(release_project):
    release_project.project.write_files(
        {"pyproject.toml": '[project]\nname = "tiny"\nversion = "1.1"\n'}
    )
    release_project.write_release("1.0")
    assert "the project is at version 1.1" in release_project.get_rejection_text()
    release_project.write_release("2.0")
    release_project.write_release("1.1")
    assert release_project.publish_as_json("--check")["version"] == "1.1"


def test_host_dependent_settings_ignored_when_matching(release_project):
    """This host cannot build CUDA for aarch64, but a release still requires that variant."""
    arch_config = 'matrix.arch = ["x86_64", "aarch64"]\nbuild.pass-env = ["JOB"]'
    release_project.write_config(ACCEL_MATRIX + arch_config).write_release(
        only=["*cpu*", "*x86_64"], environ={"JOB": "1"}
    )
    assert "cp312-cu128-aarch64: no artifact" in release_project.get_rejection_text()
    release_project.write_release(only=["*cu128-aarch64"], environ={"JOB": "2"})
    assert len(release_project.publish_as_json("--check")["variants"]) == 4


def test_nightly_build_not_mixed_with_release(release_project):
    release_project.write_config(ACCEL_MATRIX + "package.nightly = true").write_release(
        "1.0.dev20270101"
    )
    assert release_project.write_config().publish_as_json("--check")["version"] == "1.0.dev20270101"
    release_project.write_release("1.0", only=["*cpu"])
    assert "cp312-cu128: built as version 1.0.dev20270101" in release_project.get_rejection_text()


@pytest.mark.parametrize(
    ("modify_tests", "expected_message"),
    [
        (lambda tests: tests.clear(), "its manifest records no check"),
        (lambda tests: tests.pop(2), "it was never installed for cp312-cu128"),
        (lambda tests: tests[3].update(result="failed"), "test.gpu-command failed"),
    ],
)
def test_unverified_artifact_rejected(release_project, modify_tests, expected_message):
    _, wheel = release_project.write_config(
        ACCEL_MATRIX + 'test.gpu-command = "true"'
    ).write_release()
    edit_manifest(wheel, lambda manifest: modify_tests(manifest["tests"]))
    assert (
        release_project.get_rejection_text()
        == f"release-unverified: {wheel.name}: {expected_message}"
    )


def test_skipped_gpu_test_not_reported_as_passed(release_project):
    _, wheel = release_project.write_config(
        ACCEL_MATRIX + 'test.gpu-command = "true"'
    ).write_release()
    assert release_project.publish_as_json("--check")["gpu_tests"] == {"cp312-cu128": "not run"}
    text = release_project.run_publish("--check").stdout
    assert "GPU tests NOT RUN: cp312-cu128\n" in text
    assert "passed" not in text
    assert "cp312-cu128: no GPU test" in release_project.get_rejection_text(
        "--check", "--require-gpu-tests"
    )
    edit_manifest(wheel, lambda manifest: manifest["tests"][3].update(result="passed"))
    assert (
        release_project.publish_as_json("--check", "--require-gpu-tests")["gpu_tests"][
            "cp312-cu128"
        ]
        == "passed"
    )

    shutil.rmtree(release_project.dist)
    release_project.write_config().write_release()
    assert release_project.publish_as_json("--check")["gpu_tests"] == {"cp312-cu128": "none"}
