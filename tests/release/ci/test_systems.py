"""Run each CI system's pipeline with a mock manybuild that records its arguments."""

import json
import subprocess
import sys

import pytest
from support import conda_tools
from support.pipelines import PIPELINE_FILES, CiSimulator, Event
from support.projects import SCIKIT_BUILD_PYPROJECT, Project, run_git

from manybuild.cli.main import parse_arguments
from manybuild.util.files import write_script

CONFIGURATION = """
[matrix]
python = ["3.12", "3.13"]
accel = ["cpu", "cuda-12.8", "cuda-13.0"]
[build]
secrets = ["LICENSE_KEY"]
[package]
default = { accel = "cpu" }
[test]
gpu-command = "true"
[ci]
secrets = ["MANYBUILD_STORE"]
publish = "s3://releases/tiny"
publish-secrets = ["AWS_SECRET_ACCESS_KEY"]
max-size = { pypi = "1GiB" }
max-project-size = { pypi = "50GiB" }
check-url = { pypi = "https://mirror.invalid/simple/" }
require-gpu-tests = true
[[rule]]
when = { accel = "cpu" }
add.ci.publish = ["pypi"]
[[rule]]
when = { accel = "cuda" }
ci.runner = ["self-hosted", "large"]
ci.timeout = 600
[[rule]]
when = { cuda = "13.0", python = "3.13" }
ci.gpu-runner = "h100"
ci.gpu-timeout = 20
"""
SECRETS = {"LICENSE_KEY": "k", "MANYBUILD_STORE": "s", "AWS_SECRET_ACCESS_KEY": "a"}
BUILD_JOBS = ["build 1/3 cpu", "build 2/3 cu128", "build 3/3 cu130"]
TEST_JOB = "test 3/3 cu130"
SPECIAL_TEXT = "a'b\"c ''' $HOME $(touch x) `touch x` ${{ github.run_id }} $[[ inputs.x ]]"
SPECIAL_TEXT += " \\u0027 \\47 \\$ \\ é😀 #: '"

RECORDER_SCRIPT = """
import json, os, pathlib, sys
head = os.popen("git rev-parse HEAD").read().strip()
note = {"called": sys.argv[1:], "odd": os.environ.get("ODD"), "head": head}
print(json.dumps(note), file=sys.stderr)
pathlib.Path("dist/tested" if sys.argv[2] == "test" else "dist").mkdir(parents=True, exist_ok=True)
os.makedirs(".manybuild-ci/objects", exist_ok=True)
sys.exit(os.environ.get("FAIL") == sys.argv[2])
"""


@pytest.fixture
def runners(tmp_path, project, toolchains):
    (bin_directory := tmp_path / "bin").mkdir()
    (bin_directory / "noting.py").write_text(RECORDER_SCRIPT)
    for name in ("pip", "manybuild"):
        write_script(
            bin_directory / name, f'exec {sys.executable} -IS {bin_directory}/noting.py {name} "$@"'
        )
    write_script(bin_directory / "python3", f'mkdir -p "$3" && cp -R {bin_directory} "$3"')
    runner_env = {"PATH": f"{bin_directory}:/usr/bin:/bin"}
    return CiSimulator(tmp_path, project.directory, secrets=SECRETS, machines={"": runner_env})


@pytest.fixture
def run_pipeline(system, project, run_ci, runners, groovy_process, monkeypatch):
    project.write_files(
        {"pyproject.toml": SCIKIT_BUILD_PYPROJECT, "manybuild.toml": CONFIGURATION}
    ).commit_all()
    project.commit_all()
    run_git(project.directory, "branch", "target")
    run_git(project.directory, "reset", "--quiet", "HEAD^")  # So that a pull request needs a merge.
    run_ci(system, "--write")
    if system == "github":  # Its jobs must not depend on a variable.
        monkeypatch.delenv("MANYBUILD_SOURCE")
    project.commit_all()
    return lambda **event: runners.run_pipeline(system, Event(**event), groovy_process)


def list_invocations(job):
    return [json.loads(line) for line in job.log.splitlines() if line.startswith('{"called"')]


def parse_manybuild_calls(job, command):
    """Return the arguments of each `command` call in `job`, parsed by manybuild's parser."""
    lines = (
        invocation["called"][1:]
        for invocation in list_invocations(job)
        if invocation["called"][0] == "manybuild"
    )
    parsed_calls = [(line[0], parse_arguments(line)) for line in lines]
    return [arguments for name, arguments in parsed_calls if name == command]


def list_job_secrets(job):
    return {name for name in SECRETS if job.variables.get(name)}


@pytest.mark.parametrize("system", PIPELINE_FILES)
class TestEachSystem:
    def test_tag_runs_all_stages(self, run_pipeline, system):
        jobs = run_pipeline(tag="v1.0")
        assert list(jobs) == ["check", *BUILD_JOBS, TEST_JOB, "gather", "publish"]
        assert all(job.succeeded for job in jobs.values())
        assert list_invocations(jobs["check"])[0]["called"][-1] == "the source"
        assert [(c.kind, c.check) for c in parse_manybuild_calls(jobs["check"], "ci")] == [
            (system, True)
        ]
        assert not parse_manybuild_calls(jobs["check"], "diff")
        shards = [
            call.shard for name in BUILD_JOBS for call in parse_manybuild_calls(jobs[name], "build")
        ]
        assert shards == [(1, 3), (2, 3), (3, 3)]
        assert [(c.shard, c.gpu_runner) for c in parse_manybuild_calls(jobs[TEST_JOB], "test")] == [
            ((3, 3), ["h100"])
        ]
        assert (jobs[BUILD_JOBS[1]].runner, jobs[BUILD_JOBS[1]].minutes) == (
            "self-hosted,large",
            600,
        )
        assert (jobs[TEST_JOB].runner, jobs[TEST_JOB].minutes) == ("h100", 20)
        assert jobs[BUILD_JOBS[1]].variables["TIME_LIMIT"] == str((600 - 15) * 60)
        assert jobs[BUILD_JOBS[0]].variables.get("MANYBUILD_READ_ONLY") in (None, "false")
        cpu_variant_ids = ["cp312-cpu", "cp313-cpu"]
        assert [
            (c.to, c.only, c.dry_run) for c in parse_manybuild_calls(jobs["publish"], "publish")
        ] == [
            ("s3://releases/tiny", [], True),
            ("pypi", cpu_variant_ids, False),
            ("s3://releases/tiny", [], False),
        ]
        assert all(
            call.require_gpu_tests for call in parse_manybuild_calls(jobs["publish"], "publish")
        )
        assert parse_manybuild_calls(jobs["gather"], "publish")[0].require_gpu_tests
        for job in (jobs["gather"], jobs["publish"]):
            assert {
                (c.to, c.max_size, c.max_project_size, c.check_url)
                for c in parse_manybuild_calls(job, "publish")
                if c.to
            } == {
                ("s3://releases/tiny", None, None, None),
                ("pypi", "1GiB", "50GiB", "https://mirror.invalid/simple/"),
            }
        if system != "gitlab":  # On GitLab, each variable's settings control which jobs get it.
            assert {
                name: list_job_secrets(job) for name, job in jobs.items() if list_job_secrets(job)
            } == {
                **{name: {"LICENSE_KEY", "MANYBUILD_STORE"} for name in BUILD_JOBS},
                TEST_JOB: {"LICENSE_KEY"},
                "publish": {"AWS_SECRET_ACCESS_KEY"},
            }

    def test_push_to_main_does_not_publish(self, run_pipeline, runners, system):
        assert list(run_pipeline()) == ["check", *BUILD_JOBS, TEST_JOB, "gather"]
        assert (runners.directory / "caches").exists() == (system != "jenkins")

    def test_fork_runs_diff_without_secrets(self, run_pipeline, system, project, runners):
        jobs = run_pipeline(base="target", fork=True)
        # GitLab runs a fork's pipeline in the fork, with the fork's runners.
        assert list(jobs) == [
            "check",
            *BUILD_JOBS,
            *([TEST_JOB] if system == "gitlab" else []),
            "gather",
        ]
        assert all(job.succeeded and not list_job_secrets(job) for job in jobs.values())
        (diff,) = parse_manybuild_calls(jobs["check"], "diff")
        assert diff.base in (
            "origin/target",
            run_git(project.directory, "rev-parse", "target").strip(),
        )
        assert all(jobs[name].variables["MANYBUILD_READ_ONLY"] == "true" for name in BUILD_JOBS)
        assert not (runners.directory / "caches").exists()
        assert list_invocations(jobs["check"])[0]["called"][-1] == "the source"
        checks = parse_manybuild_calls(jobs["gather"], "publish")
        assert [(c.to, c.check, c.before_tag, c.require_gpu_tests) for c in checks] == [
            (None, True, False, system == "gitlab"),
            ("s3://releases/tiny", True, True, False),
            ("pypi", True, True, False),
        ]
        (commit,) = {
            invocation["head"] for job in jobs.values() for invocation in list_invocations(job)
        }
        parents = run_git(runners.workspace, "rev-parse", f"{commit}^@").split()
        assert len(parents) == (2 if system == "jenkins" else 1)

    @pytest.mark.parametrize(
        ("command", "runner"), [("build", "self-hosted,large"), ("test", "h100")]
    )
    def test_failure_reported_and_not_published(self, run_pipeline, runners, command, runner):
        runners.machines[runner] = {"FAIL": command}
        jobs = run_pipeline(tag="v1.0")
        assert [jobs[name].succeeded for name in BUILD_JOBS] == [True, *[command != "build"] * 2]
        assert parse_manybuild_calls(jobs["gather"], "report")
        assert "publish" not in jobs

    def test_special_characters_are_escaped(self, system, project, run_ci, runners, groovy_process):
        expected_value, escaped_text = (
            SPECIAL_TEXT + "\\\nnext\n",
            SPECIAL_TEXT.replace("{", "{{").replace("}", "}}"),
        )
        settings = {
            "env.ODD": escaped_text + "\\\nnext\n",
            "install": escaped_text,
            "publish": "-" + escaped_text,
            "before": f"cat <<'END'\n{SPECIAL_TEXT}\nEND",
        }
        lines = (f"ci.{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in settings.items())
        nested_project = (
            Project(project.directory / f"-{SPECIAL_TEXT}")
            .write_setuptools_project()
            .write_config("\n".join(lines))
        )
        project.commit_all()
        run_ci(system, "--write", directory=nested_project.directory)
        project.commit_all()
        jobs = runners.run_pipeline(system, Event(tag="v1"), groovy_process)
        assert not [job.log for job in jobs.values() if not job.succeeded]
        assert jobs["check"].log.startswith(SPECIAL_TEXT + "\n")
        assert list_invocations(jobs["check"])[0]["called"][-2:] == ["--", SPECIAL_TEXT]
        (publish,) = parse_manybuild_calls(jobs["publish"], "publish")
        assert (publish.project, publish.to) == (f"./-{SPECIAL_TEXT}", f"-{SPECIAL_TEXT}")
        assert {
            invocation["odd"] for job in jobs.values() for invocation in list_invocations(job)
        } == {expected_value}


LARGE_CONFIG = f"""
matrix.accel = ["cpu", "cuda-12.8"]
matrix.arch = ["x86_64", "aarch64"]
matrix.flavor = {json.dumps([f"f{number}" for number in range(150)])}
test.gpu-command = "true"
ci.gpu-runner = "h100"
ci.shards = 128
"""


def write_pipeline_files(system, project, run_ci, directory):
    """Yield pipeline files for an empty configuration, for all features, and at the limits."""
    project.write_files({"pyproject.toml": SCIKIT_BUILD_PYPROJECT})
    for index, text in enumerate(["", CONFIGURATION, LARGE_CONFIG]):
        project.write_files({"manybuild.toml": text})
        (path := directory / f"{index}.yml").write_text(run_ci(system))
        yield path


def test_workflow_passes_actionlint_and_shellcheck(project, run_ci, toolchains, tmp_path):
    tools = conda_tools.install_conda_packages("actionlint", "shellcheck") / "bin"
    (labels := tmp_path / "labels.yml").write_text("self-hosted-runner: {labels: [large, h100]}")
    command = [tools / "actionlint", "-shellcheck", tools / "shellcheck", "-config-file", labels]
    subprocess.run(
        [*command, *write_pipeline_files("github", project, run_ci, tmp_path)], check=True
    )


def test_pipeline_matches_gitlab_schema(project, run_ci, toolchains, tmp_path):
    tool = conda_tools.install_conda_packages("check-jsonschema") / "bin/check-jsonschema"
    files = write_pipeline_files("gitlab", project, run_ci, tmp_path)
    subprocess.run([tool, "--builtin-schema", "vendor.gitlab-ci", *files], check=True)
