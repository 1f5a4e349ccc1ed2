import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from support.conda_tools import install_conda_packages
from support.planning import plan_config
from support.projects import run_manybuild

from manybuild.errors import UsageError
from manybuild.plan.schema import generate_schema

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validator():
    Draft7Validator.check_schema(generated_schema := json.loads(json.dumps(generate_schema())))
    return Draft7Validator(generated_schema)


def list_schema_errors(validator, text):
    document = json.loads(json.dumps(tomllib.loads(text), default=str))
    return [error.message for error in validator.iter_errors(document)]


def test_examples_and_docs_match_schema(validator):
    texts = [path.read_text() for path in ROOT.glob("examples/**/manybuild*.toml")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        blocks = re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [
            block
            for block in blocks
            if not re.search(r"^\[(tool|build-system|project)", block, re.M)
        ]
    assert len(texts) > 10
    assert {text: errors for text in texts if (errors := list_schema_errors(validator, text))} == {}


@pytest.mark.parametrize(
    "text",
    [
        'matrix = { python = "cp312", accel = ["CUDA-12.8"], level = [1, 2] }',
        '[[matrix]]\nstd = [17]\n[[matrix]]\nstd = [20]\n[build]\ncxx-standard = "{std}"',
        'build = { memory = "16 GB", jobs = 2, defines = { A = true }, gpu-archs = ["sm_90a"] }',
        '[[rule]]\nwhen = { cuda = ">=12.8" }\nadd.build.gpu-archs = ["12.0"]\ntest.command = "x"',
        'facts.cuda."14.0" = { gpu-archs = ["9.0"], max-gcc = 16 }\nfacts.cuda."12.8".max-gcc = 15',
        '[[rule]]\nadd.ci.runner = ["large"]',
        'facts.python."3.16".released = 2027-10-01',
    ],
)
def test_schema_accepts_valid_config(validator, text):
    assert plan_config(text).variants
    assert list_schema_errors(validator, text) == []


@pytest.mark.parametrize(
    "text",
    [
        "matrix.python = [3.10]",
        "matrix.python = []",
        'matrix.cuda = ["12.8"]',
        'python = ["3.12"]',
        'build.gpu_archs = ["8.0"]',
        'build.gpu-archs = "8.0"',
        "build.cxx-standard = 18",
        "build.jobs = 0",
        'build.memory = "lots"',
        "toolchain.glibc = 2.28",
        'package.outputs = ["deb"]',
        "[[rule]]\nskip = true",
        '[[rule]]\nadd.build.cpu = "x86-64-v3"',
        '[[rule]]\nbuild.nonsense = "1"',
        "[[rule]]\nwhen.python = 3.1",
        "facts.gcc = {}",
        'facts.cuda."12.8".max-gcc = "new"',
        "facts.cuda.latest.max-gcc = 15",
    ],
)
def test_schema_rejects_invalid_config(validator, text):
    with pytest.raises(UsageError):
        plan_config(text)
    assert list_schema_errors(validator, text)


def test_schema_link_preserves_file_and_is_idempotent(project):
    file = project.directory / "manybuild.toml"
    file.write_bytes(b'\xef\xbb\xbf[matrix]\r\npython = ["3.12"]\r\n')
    file.chmod(0o640)
    for _ in range(2):
        assert run_manybuild("schema", "--link", cwd=project.directory).returncode == 0
    expected_content = b'#:schema ./manybuild.schema.json\r\n[matrix]\r\npython = ["3.12"]\r\n'
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (expected_content, 0o640)
    assert (project.directory / "manybuild.schema.json").read_text() == run_manybuild(
        "schema"
    ).stdout
    assert run_manybuild("schema", "--link", project.directory / "pyproject.toml").returncode == 2


def test_taplo_uses_linked_schema(project, toolchains):
    def run_taplo(text):
        project.write_files({"manybuild.toml": text})
        run_manybuild("schema", "--link", cwd=project.directory)
        command = [install_conda_packages("taplo") / "bin/taplo", "check", "manybuild.toml"]
        return subprocess.run(command, cwd=project.directory, capture_output=True, text=True)

    assert run_taplo((ROOT / "examples/saxpy/manybuild.toml").read_text()).returncode == 0
    invalid_result = run_taplo("[build]\ngpu_archs = []\n")
    assert invalid_result.returncode == 1
    assert "'gpu_archs' was unexpected" in invalid_result.stderr
