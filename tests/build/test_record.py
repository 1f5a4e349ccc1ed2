import json
import time

import pytest

SECRET = "hunter2-hunter2"


def read_record_json(project, variant_id):
    return json.loads((project.directory / f"dist/logs/{variant_id}.json").read_text())


def test_up_to_date_run_keeps_original_build_times(project_with_toolchains):
    project = project_with_toolchains
    start_time = time.time()
    variant = project.write_setuptools_project().write_config().build_single_variant()
    first_record = read_record_json(project, "cp312")
    assert (first_record["version"], first_record["status"], first_record["compiled"]) == (
        1,
        "built",
        2,
    )
    assert first_record["artifacts"] == [variant.wheel.name]
    assert first_record["seconds"] == variant["seconds"] > 0
    assert (
        start_time
        < first_record["steps"][0]["started"]
        < first_record["steps"][-1]["started"]
        < time.time()
    )
    assert sum(s["seconds"] for s in first_record["steps"]) == pytest.approx(
        first_record["seconds"], abs=0.1
    )
    assert variant.manifest["artifact"]["space"]["CPU code and data"] > 0

    assert project.build_single_variant()["seconds"] == 0
    project.build_single_variant("--configure-only")
    assert read_record_json(project, "cp312") == first_record | {"status": "up-to-date"}


def test_failure_record_redacted_and_removed_with_variant(project_with_toolchains):
    project = project_with_toolchains
    settings = f"""
        build.env.API_TOKEN = "{SECRET}"
        build.before = 'echo "error: rejected token $API_TOKEN"; exit 1'
    """
    project.write_setuptools_project().write_config(f'matrix.kind = ["a", "b"]\n{settings}')
    project.run_build(status=1)
    failure_record = read_record_json(project, "cp312-a")
    assert failure_record["status"] == "failed"
    assert "error: rejected token ***" in failure_record["log_end"]
    assert SECRET not in json.dumps(failure_record)

    project.write_config(f'matrix.kind = ["b", "c"]\n{settings}').run_build("--only=*-c", status=1)
    remaining_records = sorted(path.stem for path in project.directory.glob("dist/logs/*.json"))
    assert remaining_records == ["_matrix", "cp312-b", "cp312-c"]
    assert list(read_record_json(project, "_matrix")["variants"]) == ["cp312-b", "cp312-c"]
