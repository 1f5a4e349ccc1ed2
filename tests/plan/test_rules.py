import pytest
from support.planning import plan_config, plan_recipes

MATRIX = """
matrix = { python = ["3.9", "3.13", "3.13t"], accel = ["cpu", "cuda-12.4", "cuda-13.0"] }
"""


@pytest.mark.parametrize(
    ("condition", "expected_count"),
    [
        ('accel = "cuda"', 6),
        ('accel = "cuda-12"', 3),
        ('accel = "cu124"', 3),
        ('accel = ["cpu", "cuda-13.*"]', 6),
        ('cuda = "<12.8"', 3),
        ('cuda = "12"', 3),
        ('cuda = "*"', 6),
        ('python = ">=3.10"', 6),
        ('python = "3.1"', 0),
        ('python = "3.13t"', 3),
        ('python = "*t"', 3),
        ('python = "3.9", cuda = ">=12,<13"', 1),
    ],
)
def test_when_conditions(condition, expected_count):
    recipes_by_id = plan_recipes(f'{MATRIX}[[rule]]\nwhen = {{ {condition} }}\nbuild.env.HIT = "1"')
    assert sum("HIT" in recipe.build.env for recipe in recipes_by_id.values()) == expected_count


def test_merge_replace_and_append_semantics():
    (variant,) = plan_config("""
        matrix = { python = ["3.12"], accel = ["cuda-12.8"] }
        build = { env = { A = "1", B = "1" }, args = ["old"], gpu-archs = ["8.0"] }
        [[rule]]
        build = { env = { B = "2" }, args = ["new"] }
        [[rule]]
        when = { cuda = ">=12.8" }
        add.build.gpu-archs = ["12.0"]
    """).variants
    build = variant.recipe.build
    assert (build.env, build.args) == ({"A": "1", "B": "2"}, ("new",))
    assert build.gpu_archs == ("8.0", "12.0")
    assert variant.origins["build.env.A"] == "[build]"
    assert variant.origins["build.env.B"] == "rule 1"
    assert variant.origins["build.gpu-archs"] == "[build], rule 2"


def test_skip_rule_records_reason():
    result = plan_config(
        f'{MATRIX}[[rule]]\nwhen = {{ accel = "cpu", python = "<3.12" }}\nskip = "why"'
    )
    assert [(row.axes, row.reason) for row in result.skipped] == [
        ({"python": "3.9", "accel": "cpu"}, "why")
    ]


def test_templates_expanded_except_in_commands():
    (recipe,) = plan_recipes("""
        matrix = { python = ["3.12"], accel = ["cuda-12.8"], std = [20], libc = ["2.34"] }
        toolchain.glibc = "{libc}"
        build.cxx-standard = "{std}"
        build.env.A = "{cuda} {cuda.major} {cuda.minor} {cuda.nodot} {{std}} {accel}"
        test.command = "echo ${HOME} {cuda}"
    """).values()
    assert recipe.build.env == {"A": "12.8 12 8 128 {std} cuda-12.8"}
    assert (recipe.toolchain.glibc, recipe.build.cxx_standard) == ("2.34", 20)
    assert recipe.test.command == "echo ${HOME} {cuda}"
