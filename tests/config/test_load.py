import pytest

from manybuild.config.durations import parse_duration
from manybuild.config.sizes import parse_size

CANONICAL_CONFIG = '[matrix]\npython = ["3.12"]\naccel = ["cuda-12.8"]\n'


@pytest.mark.parametrize(
    ("text", "key", "fix"),
    [
        ("[build]\ngpu_archs = []", "build.gpu_archs", "Did you mean gpu-archs?"),
        ("[biuld]", "biuld", "Did you mean build?"),
        ('[build]\nglibc = "2.28"', "build.glibc", "belongs in [toolchain]"),
        ("[matrix]\npython = [3.10]", "matrix.python", "in quotes"),
        ('build.jobs = "2"', "build.jobs", "without quotes"),
        ('build.memory = "plenty"', "build.memory", 'as in "16 GB"'),
        ('build.timeout = "soon"', "build.timeout", 'as in "90m"'),
        ("[matrix]\npython = []", "matrix.python", "List a value"),
        ('[matrix]\npython = ["3.99"]', "matrix.python", "3.13t"),
        ('[matrix]\npython = ["3.12t"]', "matrix.python", "3.13t"),
        ('[matrix]\npyhton = ["3.12"]', "matrix.pyhton", "Did you mean python?"),
        ('[matrix]\ncuda = ["12.8"]', "matrix.cuda", 'accel = ["cuda-12.8"]'),
        ('[matrix]\naccel = ["cuda-12.7"]', "matrix.accel", "[facts.cuda"),
        ('[matrix]\naccel = ["gpu"]', "matrix.accel", "cuda-12.8"),
        ('[matrix]\nblas = ["a/b"]', "matrix.blas", "letters and digits"),
        ("[toolchain]\nglibc = 2.28", "toolchain.glibc", '"2.28"'),
        ('[toolchain]\ncompiler = "icc"', "toolchain.compiler", "gcc-13"),
        ('[build]\ngpu-archs = "8.0"', "build.gpu-archs", "as a list"),
        ("[build]\ngpu-archs = [8.0]", "build.gpu-archs", "in quotes"),
        ('[build]\ngpu-archs = ["8.5"]', "build.gpu-archs", "8.6"),
        ('[build]\nenv = { A = "{pyton}" }', "build.env", "Did you mean python?"),
        ('[build]\nenv = { A = "{cuda}" }', "build.env", "into a rule"),
        ('[build]\nenv = { CC = "cc" }', "build.env", "toolchain.compiler"),
        ('[build]\ndefines = { A = "1" }', "build.defines", "CPPFLAGS"),
        ('[build]\nrequires = ["numpy 2"]', "build.requires", "numpy>=2"),
        ('[[rule]]\nwhen = { acel = "cpu" }', "when.acel", "Did you mean accel?"),
        ('[[rule]]\nwhen = { accel = "cuad" }', "when.accel", "Did you mean cuda?"),
        ('[[rule]]\nwhen = { cuda = ">>12" }', "when.cuda", ">=12.4"),
        ("[[rule]]\nskip = true", "rule 1: skip", "not supported upstream"),
        ("[[rule]]\nadd.build.jobs = 1", "add.build.jobs", "without add"),
        ('[matrix]\nx = ["aa"]\n[package]\ndefault.x = "aaa"', "package.default", "mean aa?"),
        ('[facts.cuda."99.0"]\nmax-gcc = 20', 'facts.cuda."99.0"', "gpu-archs"),
        ("[build]\nenv = { A = 2027-01-01 }", "build.env", "in quotes"),
        ("[matrix]\npython\u00a0= []", "line 2", r"python\xa0="),
        ("[matrix\n", "line 1", "not valid TOML"),
    ],
)
def test_config_error_names_file_key_and_fix(project, tmp_path, text, key, fix):
    result = project.write_files({"manybuild.toml": text}).run_command("build")
    assert result.returncode == 2, result.stderr
    for expected in ("manybuild.toml", key, fix):
        assert expected in result.stderr
    assert not (tmp_path / "cache").exists()
    assert not (project.directory / "dist").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CANONICAL_CONFIG.encode(),
        CANONICAL_CONFIG.replace("\n", "\r\n").encode(),
        CANONICAL_CONFIG.replace("cuda-12.8", "CUDA-12.8").encode(),
        CANONICAL_CONFIG.replace("cuda-12.8", "cu128").replace("3.12", "cp312").encode(),
    ],
)
def test_aliases_and_encodings_give_same_plan(project, content):
    expected_plan = project.write_files({"manybuild.toml": CANONICAL_CONFIG}).run_plan()
    (project.directory / "manybuild.toml").write_bytes(content)
    assert project.run_plan() == expected_plan


def test_three_config_locations(project, tmp_path):
    embedded_config = CANONICAL_CONFIG.replace("[matrix]", "[tool.manybuild.matrix]")
    expected = project.write_files({"pyproject.toml": embedded_config}).run_plan()
    assert [variant["id"] for variant in expected["variants"]] == ["cp312-cu128"]

    assert (
        "two configurations"
        in project.write_files({"manybuild.toml": ""}).run_command("plan").stderr
    )

    (tmp_path / "other.toml").write_text(CANONICAL_CONFIG)
    assert project.run_plan("--config", tmp_path / "other.toml") == expected


def test_size_and_duration_formats():
    assert set(map(parse_size, ["16 GB", "16gb", "16G", "16\xa0GB", 16 * 10**9])) == {16 * 10**9}
    assert set(map(parse_duration, ["90m", "1h 30m", "1.5 hours", "90\xa0min", 5400])) == {5400}
