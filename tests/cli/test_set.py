import json

import pytest

CONFIG = """
matrix.accel = ["cuda-12.8"]
[[rule]]
build = { gpu-archs = ["8.0"], cxx-standard = 14, env = { KEPT = "1" } }
"""


def test_set_overrides_rules_and_appears_in_explain(project):
    assignments = [
        "build.cxx-standard = 17",
        "toolchain.compiler=gcc-13",
        'add.build.gpu-archs=["9.0"]',
        "build.env.FLAGS=-DCUDA={cuda.major} -g",
    ]
    options = [f"--set={assignment}" for assignment in assignments]
    result = project.write_config(CONFIG).run_command("explain", "--json", *options)
    settings = json.loads(result.stdout)["variants"][0]["settings"]
    assert settings["build.cxx-standard"] == {"value": 17, "origin": "--set"}
    assert settings["toolchain.compiler"]["value"] == "gcc-13"
    assert settings["build.gpu-archs"] == {"value": ["8.0", "9.0"], "origin": "rule 1, --set"}
    assert settings["build.env.FLAGS"]["value"] == "-DCUDA=12 -g"
    assert settings["build.env.KEPT"] == {"value": "1", "origin": "rule 1"}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("build.cxx-standard", "is not of the form TABLE.KEY=VALUE"),
        ('matrix.python=["3.12"]', "To choose variants, use --only"),
        ("build.cxx_standard=17", "cxx-standard"),
        ("build.gpu-archs=all", 'Write it as a list: gpu-archs = ["all"]'),
        ("add.build.args=[--a]", "is not valid TOML"),
        ("package.version=1.10", "Put text and version numbers in quotes"),
        ("toolchain.compiler=icc", '--set: toolchain.compiler = "icc"'),
    ],
)
def test_invalid_set_error_names_option_not_file(project, assignment, message):
    result = project.write_config(CONFIG).run_command("plan", "--set", assignment)
    assert result.returncode == 2
    assert message in result.stderr
    assert "--set" in result.stderr
    assert "manybuild.toml" not in result.stderr
