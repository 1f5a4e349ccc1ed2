"""The release functions of `manybuild.api`, called in this process."""

import pytest

from manybuild import api


def test_index_publish_and_report_return_results_and_print_nothing(release_project, capfd):
    wheels = release_project.write_release(output_directory=release_project.site / "shard")
    names = [path.name for path in wheels]
    index = api.index_artifacts(
        api.IndexOptions(output_directory=release_project.dist, merge=wheels[0].parent)
    )
    assert [file.path for file in index.files] == [release_project.dist / name for name in names]

    options = api.PublishOptions(
        output_directory=release_project.dist,
        project=release_project.project.directory,
        target=release_project.site,
        max_size=10**6,
    )
    events = []
    result = api.publish_release(options, on_event=events.append)
    assert (result.version, result.findings) == ("1.0", [])
    assert set(events) == {api.FileUploaded(file=p.name, size=p.stat().st_size) for p in wheels}
    assert {file.status for file in result.files} == {api.UploadStatus.UPLOADED}
    assert {f.status for f in api.publish_release(options).files} == {api.UploadStatus.EXISTING}
    with pytest.raises(AttributeError):
        result.version = "2.0"

    report = api.read_report(str(release_project.dist))
    assert [file.name for variant in report.results for file in variant.files] == names
    assert capfd.readouterr() == ("", "")


def test_rejected_release_is_a_result_and_invalid_options_raise(release_project):
    release_project.write_release(only=["*cpu"])
    paths = {"output_directory": release_project.dist, "project": release_project.project.directory}
    result = api.publish_release(api.PublishOptions(**paths, check=True))
    assert result.missing_variants == ["cp312-cu128"]
    assert [finding.cause for finding in result.findings] == ["release-incomplete"]
    with pytest.raises(api.UsageError, match="no target"):
        api.publish_release(api.PublishOptions(**paths))
    with pytest.raises(api.UsageError, match="Did you mean github"):
        api.CiOptions(kind="gihtub")
    with pytest.raises(api.UsageError, match="Did you mean builder"):
        api.ImageOptions(kind="buidler")


def test_ci_and_image_files_are_generated_without_printing(project, capfd):
    project.copy_saxpy_example()
    plan = api.PlanOptions(project=project.directory, only="cp312-cpu")
    options = api.CiOptions(kind="gitlab", plan=plan)
    statuses = [
        function(options)[0].status
        for function in (api.check_ci_files, api.write_ci_files, api.check_ci_files)
    ]
    assert statuses == ["missing", "written", "up to date"]
    pipeline = api.render_ci_file(options)
    assert pipeline.path.read_text() == pipeline.text

    notices = []
    dockerfile = api.render_image_file(
        api.ImageOptions(kind="builder", plan=plan), on_event=notices.append
    )
    assert dockerfile.context_directory == project.directory
    assert "/manybuild container install" in dockerfile.text
    assert ["without manybuild.lock" in notice.message for notice in notices] == [True]
    assert capfd.readouterr() == ("", "")
