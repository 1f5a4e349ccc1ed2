import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.planning import plan_config, plan_recipes

from manybuild.errors import UsageError


def test_default_matrix_has_supported_pythons():
    assert list(plan_recipes("")) == ["cp311", "cp312", "cp313", "cp314", "cp315"]
    assert list(plan_recipes("", requires_python=">=3.12.1,<3.14")) == ["cp312", "cp313"]
    assert {recipe.label for recipe in plan_recipes("").values()} == {""}


def test_id_and_label_axis_order():
    recipes_by_id = plan_recipes("""
        [matrix]
        blas = ["openblas", "MKL_2"]
        abi = ["pre-cxx11"]
        accel = ["cuda-12.8"]
        python = ["3.14t"]
        [package]
        default = { blas = "openblas" }
    """)
    assert {variant_id: recipe.label for variant_id, recipe in recipes_by_id.items()} == {
        "cp314t-cu128-precxx11-openblas": "cu128.precxx11",
        "cp314t-cu128-precxx11-MKL_2": "cu128.precxx11.mkl.2",
    }


def test_multiple_matrices_form_union():
    recipes_by_id = plan_recipes("""
        [[matrix]]
        python = ["3.12", "3.13"]
        [[matrix]]
        python = ["3.13"]
        check = ["asan"]
        [[matrix]]
        python = ["3.12"]
    """)
    assert list(recipes_by_id) == ["cp312", "cp313", "cp313-asan"]


def test_colliding_labels_rejected():
    with pytest.raises(UsageError, match=r"label 'a\.1'"):
        plan_config('matrix.flavour = ["a-1", "A_01"]')


def test_unsupported_combination_skipped_with_reason():
    result = plan_config("""
        matrix = { python = ["3.12"], accel = ["cpu", "cuda-12.1"], cc = ["gcc-12", "gcc-14"] }
        toolchain.compiler = "{cc}"
    """)
    assert len(result.variants) == 3
    (skipped_row,) = result.skipped
    assert skipped_row.reason == "cuda-12.1 accepts gcc up to 12, not gcc-14"


def test_axis_value_without_variant_rejected():
    with pytest.raises(UsageError, match=r"accel cuda-12\.1 has no supported variant"):
        plan_config('matrix.accel = ["cpu", "cuda-12.1"]\ntoolchain.compiler = "gcc-14"')
    with pytest.raises(UsageError, match=r"requires Python >=3\.12"):
        plan_config('matrix.python = ["3.11", "3.12"]', requires_python=">=3.12")


def test_default_compiler_limited_by_cuda():
    recipes_by_id = plan_recipes(
        'matrix = { python = ["3.12"], accel = ["cpu", "cuda-12.1", "cuda-13.0"] }'
    )
    assert [r.toolchain.compiler for r in recipes_by_id.values()] == ["gcc-14", "gcc-12", "gcc-14"]


def test_facts_table_adds_cuda_release():
    recipes_by_id = plan_recipes("""
        matrix = { python = ["3.12"], accel = ["cuda-99.0"] }
        build.gpu-archs = ["9.0", "30.0"]
        facts.cuda."99.0" = { gpu-archs = ["30.0"], max-gcc = 20 }
    """)
    assert recipes_by_id["cp312-cu990"].gpu_archs == ("30.0",)


def test_variant_limit_checked_before_expansion():
    axes = "\n".join(f"matrix.axis{i} = {list(range(100))}" for i in range(6))
    with pytest.raises(UsageError, match="limit is 20,000"):
        plan_config(axes)


def test_recipe_contains_only_pass_env_variables():
    text = 'matrix.python = ["3.12"]\nbuild = { pass-env = ["A", "C"], secrets = ["B"] }'
    recipe = plan_recipes(text, environ={"A": "1", "B": "2", "D": "4"})["cp312"]
    assert recipe.passed_env == {"A": "1"}


@given(st.lists(st.from_regex("[a-z]{1,5}", fullmatch=True), min_size=2, max_size=5, unique=True))
def test_added_axis_value_preserves_other_recipes(values):
    original_recipes = plan_recipes(f"matrix.flavour = {values[:-1]}")
    extended_recipes = plan_recipes(f"matrix.flavour = {values}")
    assert all(
        extended_recipes[variant_id] == original_recipes[variant_id]
        for variant_id in original_recipes
    )
