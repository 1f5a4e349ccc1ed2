"""Run a committed pipeline as its CI system would: each job in a fresh clone, one at a time."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import yaml

from support import conda_tools, releases
from support.projects import run_git

PIPELINE_FILES = {
    "github": ".github/workflows/manybuild.yml",
    "gitlab": ".gitlab-ci.yml",
    "jenkins": "Jenkinsfile",
}


def write_installer_wheel(directory, preamble=""):
    """Return a wheel whose script runs `preamble`, then the manybuild under test."""
    path = releases.write_fake_wheel(directory, "manybuild", "0")
    with zipfile.ZipFile(path, "a") as wheel:
        site = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        wheel.writestr("here.pth", f"{site}\n{Path(__file__).parent}\n")
        wheel.writestr(
            "launcher.py", f"import sys\n{preamble}\nfrom manybuild.cli.main import main"
        )
        entry_points = "[console_scripts]\nmanybuild = launcher:main\n"
        wheel.writestr("manybuild-0.dist-info/entry_points.txt", entry_points)
    return path


@dataclass
class Event:
    """A push of `tag`, a pull request against the branch `base`, or else a push to main."""

    tag: str = ""
    base: str = ""
    fork: bool = False


@dataclass
class Job:
    name: str
    runner: str
    minutes: int | None = None
    succeeded: bool = True
    log: str = ""
    # All environment variables that the CI system passed to its steps.
    variables: dict = field(default_factory=dict)


class CiSimulator:
    """Simulated CI runners. `machines` maps each runner label, or "" for all, to variables."""

    def __init__(self, directory, repository, *, secrets=None, machines=None):
        self.directory, self.repository = directory, repository
        self.secrets, self.machines = secrets or {}, machines or {}
        self.workspace = directory / "workspace"
        self.summary = directory / "summary.md"
        self.jobs = []
        self.identity_provider = None  # A PyPIServer, for jobs that may request OIDC tokens.
        self.retry_last_job = None  # Runs it again, and returns the new Job.
        self._install_snapshots = {}

    def run_pipeline(self, system, event, groovy=None):
        """Run the pipeline of `system` for `event`, and return the jobs that ran, by name."""
        self.jobs = []
        shutil.rmtree(self.directory / "artifacts", ignore_errors=True)
        text = (self.repository / PIPELINE_FILES[system]).read_text()
        if system == "jenkins":
            _run_jenkinsfile(self, text, event, groovy)
        else:
            {"github": _run_github_workflow, "gitlab": _run_gitlab_pipeline}[system](
                self, yaml.safe_load(text), event
            )
        return {job.name: job for job in self.jobs}

    def start_job(self, name, runner, minutes=None):
        shutil.rmtree(self.workspace, ignore_errors=True)
        run_git(self.repository, "clone", "--quiet", ".", self.workspace)
        self.jobs.append(Job(name, runner, minutes))
        return self.jobs[-1]

    def run_script(self, script, variables, shell="bash"):
        job, tool_directory = self.jobs[-1], self.workspace / ".manybuild-ci"
        job.variables |= variables
        # Installation takes seconds, so its result is reused.
        if script in self._install_snapshots:
            shutil.copytree(
                self._install_snapshots[script], tool_directory, symlinks=True, dirs_exist_ok=True
            )
            return True
        machine_env = self.machines.get("", {}) | self.machines.get(job.runner, {})
        result = subprocess.run(
            [shell, "-ec", script],
            cwd=self.workspace,
            env={**os.environ, **machine_env, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        job.log += result.stdout
        job.succeeded &= not result.returncode
        if job.succeeded and "/pip install" in script:
            snapshot_directory = self._install_snapshots[script] = (
                self.directory / f"installed-{len(self._install_snapshots)}"
            )
            shutil.copytree(
                tool_directory,
                snapshot_directory,
                symlinks=True,
                ignore=shutil.ignore_patterns("objects"),
            )
        return not result.returncode

    def save_files(self, storage_path, path, *, keep_path=True):
        source = self.workspace / path
        target = self.directory / storage_path / (path if keep_path else "")
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)

    def merge_target_branch(self, branch):
        """As Jenkins's git plugin does for a pull request, with another time on each agent."""
        date = f"@{1_800_000_000 + len(self.jobs)} +0000"
        identity = ["-c", "user.name=Jenkins", "-c", "user.email=nobody@nowhere"]
        command = ["git", *identity, "merge", "--quiet", "--no-edit", f"origin/{branch}"]
        env = os.environ | {"GIT_AUTHOR_DATE": date, "GIT_COMMITTER_DATE": date}
        subprocess.run(command, cwd=self.workspace, env=env, check=True, capture_output=True)

    def restore_files(self, storage_path, destination=""):
        if exists := (self.directory / storage_path).exists():
            shutil.copytree(
                self.directory / storage_path, self.workspace / destination, dirs_exist_ok=True
            )
        return exists


def _run_github_workflow(simulator, workflow, event):
    base = event.base and run_git(simulator.repository, "rev-parse", event.base).strip()
    context = {
        "github.event_name": "pull_request" if base else "push",
        "github.ref_type": "tag" if event.tag else "branch",
        "github.repository": "own",
        "github.event.pull_request.base.sha": base,
        "github.event.pull_request.head.repo.full_name": base and ("fork" if event.fork else "own"),
        "github.run_id": os.urandom(4).hex(),
        **{f"secrets.{name}": value for name, value in simulator.secrets.items()},
    }
    for key, job in workflow["jobs"].items():
        dependency_results = [context[f"needs.{other}.result"] for other in job.get("needs", [])]
        completed_jobs = []
        if _should_run(job, set(dependency_results) <= {"success"}, context):
            for row in job.get("strategy", {"matrix": {"include": [{}]}})["matrix"]["include"]:
                values = context | {f"matrix.{name}": value for name, value in row.items()}
                spec = _expand_expressions({"name": key} | job, values)
                simulator.retry_last_job = partial(_run_github_job, simulator, spec, values)
                completed_jobs.append(simulator.retry_last_job())
        job_result = "success" if all(job.succeeded for job in completed_jobs) else "failure"
        context[f"needs.{key}.result"] = job_result if completed_jobs else "skipped"


def _evaluate_expression(expression, context):
    code = expression.replace("!cancelled()", "True").replace("&&", "and").replace("||", "or")
    return eval(re.sub(r"\b\w+\.[\w.-]+", lambda name: repr(context.get(name[0], "")), code))


def _expand_expressions(value, context):
    def format_match(match):
        result = _evaluate_expression(match[1], context)
        return json.dumps(result) if isinstance(result, bool) else str(result)

    if isinstance(value, dict):
        return {k: v if k == "if" else _expand_expressions(v, context) for k, v in value.items()}
    if isinstance(value, list):
        return [_expand_expressions(item, context) for item in value]
    return re.sub(r"\$\{\{(.*?)\}\}", format_match, value) if isinstance(value, str) else value


def _should_run(item, has_no_failure, context):
    condition = item.get("if", "True").removeprefix("${{").removesuffix("}}")
    return (has_no_failure or "cancelled()" in condition) and _evaluate_expression(
        condition, context
    )


def _run_github_job(simulator, spec, context):
    runner = spec["runs-on"]
    runner = runner if isinstance(runner, str) else ",".join(runner)
    job = simulator.start_job(spec["name"], runner, int(spec["timeout-minutes"]))
    variables = {"GITHUB_STEP_SUMMARY": str(simulator.summary)}
    if simulator.identity_provider and spec.get("permissions", {}).get("id-token") == "write":
        variables |= simulator.identity_provider.get_github_variables()
    for step in spec["steps"]:
        if not _should_run(
            step, job.succeeded, context | {"job.status": "success" if job.succeeded else "failure"}
        ):
            continue
        inputs = step.get("with", {})
        match step.get("uses", "").partition("@")[0].removeprefix("actions/"):
            case "":
                simulator.run_script(step["run"], step.get("env", {}) | variables)
            case "cache/save":
                simulator.save_files(f"caches/{inputs['key']}", inputs["path"])
            case "cache/restore":
                for stored_path in sorted(
                    simulator.directory.glob(f"caches/{inputs['restore-keys']}*")
                )[:1]:
                    simulator.restore_files(stored_path)
            case "upload-artifact":
                assert 1 <= int(inputs["retention-days"]) <= 90
                for path in inputs["path"].splitlines():
                    simulator.save_files(f"artifacts/{inputs['name']}", path, keep_path=False)
            case "download-artifact" if "name" in inputs:
                job.succeeded &= simulator.restore_files(
                    f"artifacts/{inputs['name']}", inputs["path"]
                )
            case "download-artifact":
                for stored_path in simulator.directory.glob(f"artifacts/{inputs['pattern']}"):
                    simulator.restore_files(stored_path, inputs["path"])
            case "setup-python":
                assert inputs["python-version"] == "{}.{}".format(*sys.version_info)
            case other:
                assert other == "checkout"
    return job


def _run_gitlab_pipeline(simulator, pipeline, event):
    predefined_variables = {
        "CI_PIPELINE_SOURCE": "merge_request_event" if event.base else "push",
        "CI_COMMIT_TAG": event.tag,
        "CI_COMMIT_BRANCH": "" if event.tag or event.base else "main",
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": event.base
        and run_git(simulator.repository, "rev-parse", event.base).strip(),
        **({} if event.base else simulator.secrets),  # They are protected variables.
    }

    def find_matching_rule(rules):
        def evaluate_condition(condition):
            code = re.sub(r"(\$\w+) =~ /(\S+)/", r"re.search(r'\2', \1)", condition)
            code = re.sub(r"\$(CI_\w+)", lambda name: repr(predefined_variables[name[1]]), code)
            return eval(code.replace("&&", "and").replace("||", "or"))

        return next((rule for rule in rules if evaluate_condition(rule.get("if", "True"))), None)

    if (rule := find_matching_rule(pipeline["workflow"]["rules"])) is None:
        return
    specs = {}
    for name, job_spec in pipeline.items():
        if name not in ("workflow", "variables", "stages") and name[0] != ".":
            parent = pipeline.get(job_spec.get("extends"), {})
            variables = predefined_variables | pipeline["variables"] | rule.get("variables", {})
            variables |= parent.get("variables", {})
            specs[name] = parent | job_spec | {"variables": variables | job_spec["variables"]}
    for stage in pipeline["stages"]:
        previous_jobs = list(simulator.jobs)
        for name, spec in specs.items():
            dependencies = [
                job for job in previous_jobs if job.name in spec.get("needs", [job.name])
            ]
            should_run = spec.get("when") == "always" or (
                all(job.succeeded for job in dependencies)
                and len(dependencies) >= len(spec.get("needs", []))
            )
            if (
                spec["stage"] == stage
                and should_run
                and find_matching_rule(spec.get("rules", [{}])) is not None
            ):
                simulator.retry_last_job = partial(
                    _run_gitlab_job, simulator, name, spec, dependencies
                )
                simulator.retry_last_job()


def _run_gitlab_job(simulator, name, spec, dependencies):
    minutes = int(spec["timeout"].removesuffix(" minutes")) if "timeout" in spec else None
    job, cache = (
        simulator.start_job(name, ",".join(spec.get("tags", [])), minutes),
        spec.get("cache"),
    )
    if cache:
        simulator.restore_files(f"caches/{cache['key']}")
    for dependency in dependencies:
        simulator.restore_files(f"artifacts/{simulator.jobs.index(dependency)}")
    assert not any("$[[" in script for script in spec["script"])
    variables = spec["variables"]
    if simulator.identity_provider and "id_tokens" in spec:
        variables = variables | simulator.identity_provider.get_gitlab_variables(spec["id_tokens"])
    for script in spec["script"]:
        if not simulator.run_script(script, variables):
            break
    for script in spec.get("after_script", []):
        simulator.run_script(script, spec["variables"])
    is_pushed = cache and "push" in variables[cache["policy"].removeprefix("$")]
    for path in (
        cache["paths"] if is_pushed and (job.succeeded or cache["when"] == "always") else ()
    ):
        simulator.save_files(f"caches/{cache['key']}", path)
    artifacts_spec = spec.get("artifacts")
    for path in (
        artifacts_spec["paths"]
        if artifacts_spec and (job.succeeded or artifacts_spec["when"] == "always")
        else ()
    ):
        simulator.save_files(f"artifacts/{len(simulator.jobs) - 1}", path)
    return job


class GroovyProcess:
    """One process for all Jenkinsfiles, started when the first is run."""

    process = None

    def send_message(self, message):
        if not self.process:
            prefix = conda_tools.install_conda_packages("groovy")
            java = {"JAVA_HOME": f"{prefix}/lib/jvm", "JAVA_OPTS": "-XX:TieredStopAtLevel=1"}
            self.process = subprocess.Popen(
                [prefix / "bin/groovy", Path(__file__).with_name("jenkins.groovy")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | java | {"CONDA_PREFIX": str(prefix)},
                text=True,
            )
        print(json.dumps(message), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        if self.process:
            self.process.communicate()


def _run_jenkinsfile(simulator, text, event, groovy):
    env = {
        "TAG_NAME": event.tag,
        "CHANGE_ID": event.base and "1",
        "CHANGE_TARGET": event.base,
        "CHANGE_FORK": "someone" if event.fork else "",
    }
    reply = {"text": text, "env": {k: v for k, v in env.items() if v}, "secrets": simulator.secrets}
    while True:
        request, reply = groovy.send_message(reply), True
        match request:
            case ["node", name, label]:
                simulator.start_job(name, label.replace(" && ", ","))
            case ["checkout"] if event.base:
                simulator.merge_target_branch(event.base)
            case ["timeout", minutes]:
                simulator.jobs[-1].minutes = minutes
            case ["sh", script, variables]:
                reply = simulator.run_script(script, variables, "sh")
            case ["stash", name, files]:
                (simulator.directory / "artifacts" / name).mkdir(parents=True)
                simulator.save_files(f"artifacts/{name}", files.removesuffix("/**"))
            case ["unstash", name]:
                assert simulator.restore_files(f"artifacts/{name}")
            case ["end", error]:
                assert not error
                return
