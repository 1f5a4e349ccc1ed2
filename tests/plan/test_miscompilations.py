import pytest

from manybuild.plan import miscompilations


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (["12.8", "12.9.86", "13.0", "13.2", "13.2.78"], True),
        (["11.8", "12.6", "12.6.85", "13.2.86", "13.3", "13.3.33", "14.0"], False),
    ],
)
def test_affected_versions(versions, expected):
    assert {miscompilations.has_known_miscompilation(version) for version in versions} == {expected}


def test_plan_warns_about_affected_variants(project):
    project.write_config('matrix.accel = ["cpu", "cuda-12.6", "cuda-12.8", "cuda-13.3"]')
    (warning,) = (
        line for line in project.run_command("plan").stdout.splitlines() if "warning" in line
    )
    assert warning.startswith("warning: cp312-cu128: nvcc 12.8 can miscompile kernels with two")
    assert [len(variant["warnings"]) for variant in project.run_plan()["variants"]] == [0, 0, 1, 0]
