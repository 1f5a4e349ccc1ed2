import pytest
from support.planning import plan_config, plan_recipes

from manybuild.errors import UsageError

FLASH_ATTENTION = """
[matrix]
python = ["3.9", "3.10", "3.11", "3.12", "3.13"]
accel = ["cuda-11.8", "cuda-12.6", "cuda-12.8"]
torch = ["2.4", "2.5", "2.6", "2.7", "2.8", "2.9"]
[toolchain]
torch-cuda = "nearest"
[[rule]]
when = { cuda = "11" }
toolchain.source = "system"
"""


def plan_single_recipe(matrix, settings="", **options):
    (recipe,) = plan_recipes(
        f'matrix = {{ python = ["3.12"], {matrix} }}\n{settings}', **options
    ).values()
    return recipe


def test_unavailable_torch_builds_skipped_with_reason():
    result = plan_config(FLASH_ATTENTION)
    assert len(result.variants) + len(result.skipped) == 90
    reasons = {tuple(row.axes.values()): row.reason for row in result.skipped}
    assert reasons["3.13", "cuda-12.6", "2.4"] == "torch 2.4.1 has no build for Python 3.13"
    assert reasons["3.12", "cuda-11.8", "2.8"].startswith("torch 2.8.0 has no cuda-11.8 build")
    assert all("has no" in reason for reason in reasons.values())
    assert len(reasons) == 15


def test_a_python_that_pypi_lacks_gets_torch_from_the_pytorch_index():
    matrix = 'matrix = { python = ["3.14", "3.15"], accel = ["cuda-13.0"], torch = ["2.14"] }'
    assert [(r.torch.requirement, r.torch.index) for r in plan_recipes(matrix).values()] == [
        ("torch==2.14.1", ""),
        ("torch==2.14.1+cu130", "https://download.pytorch.org/whl/cu130"),
    ]


@pytest.mark.parametrize("rocm", ["10.1", "10.2"])
def test_torch_2_16_has_rocm_builds(rocm):
    torch = plan_single_recipe(f'accel = ["rocm-{rocm}"], torch = ["2.16"]').torch
    assert torch.index == f"https://download.pytorch.org/whl/rocm{rocm}"


def test_torch_build_determines_index_and_abi():
    pypi_recipe = plan_single_recipe('accel = ["cuda-12.4"], torch = ["2.6.0"]')
    assert (pypi_recipe.torch.requirement, pypi_recipe.torch.index) == ("torch==2.6.0", "")
    assert (pypi_recipe.abi, pypi_recipe.label) == ("pre-cxx11", "cu124.torch2.6.0")

    torch_index_recipe = plan_single_recipe(
        'accel = ["cuda-12.6"], torch = ["2.6"]', 'build.env.ABI = "{abi}"'
    )
    assert torch_index_recipe.torch.requirement == "torch==2.6.0+cu126"
    assert torch_index_recipe.torch.index == "https://download.pytorch.org/whl/cu126"
    assert torch_index_recipe.build.env == {"ABI": "cxx11"}

    assert (
        plan_single_recipe('accel = ["rocm-6.2"], torch = ["2.6"]').torch.accel_tag == "rocm6.2.4"
    )


def test_unavailable_torch_abi_skipped():
    result = plan_config("""
        [matrix]
        python = ["3.12"]
        torch = ["2.6", "2.9"]
        abi = ["cxx11", "pre-cxx11"]
    """)
    assert [v.recipe.id for v in result.variants] == [
        "cp312-torch2.6-precxx11",
        "cp312-torch2.9-cxx11",
    ]


def test_torch_cuda_allows_only_minor_version_mismatch():
    matrix = 'accel = ["cuda-12.2"], torch = ["2.9"]'
    with pytest.raises(UsageError, match="torch-cuda"):
        plan_single_recipe(matrix)
    assert (
        plan_single_recipe(matrix, 'toolchain.torch-cuda = "12.8"').torch.requirement
        == "torch==2.9.1"
    )
    with pytest.raises(UsageError, match="another major version"):
        plan_single_recipe(matrix, 'toolchain.torch-cuda = "13.0"')


def test_facts_table_adds_torch_release():
    matrix = 'accel = ["cuda-13.0"], torch = ["9.1"]'
    with pytest.raises(UsageError, match=r"facts\.torch"):
        plan_single_recipe(matrix)
    facts = """[facts.torch."9.1.2"]
        python = ["3.12"]
        pypi = "cuda-13.0"
        builds = { "cuda-13.0" = "cxx11" }"""
    assert plan_single_recipe(matrix, facts).torch.requirement == "torch==9.1.2"


def test_aarch64_torch_requires_aarch64_host():
    text = 'matrix = { python = ["3.12"], torch = ["2.9"], arch = ["x86_64", "aarch64"] }'
    with pytest.raises(UsageError, match="torch variants for aarch64 require an aarch64 host"):
        plan_config(text)
    assert (
        plan_single_recipe('torch = ["2.9"]', host_arch="aarch64").torch.requirement
        == "torch==2.9.1"
    )


def test_index_credentials_rejected_and_redacted():
    with pytest.raises(UsageError, match="netrc") as exc_info:
        plan_single_recipe(
            'torch = ["2.9"]', 'toolchain.torch-index = "https://me:hunter2@example.invalid"'
        )
    assert "hunter2" not in str(exc_info.value)
