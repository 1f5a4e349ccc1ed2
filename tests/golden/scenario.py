"""Run every command on a small project, and collect the JSON and TOML documents that it emits."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

from support import nvml

GOLDEN_DIRECTORY = Path(__file__).parent
ALL_SETTINGS_FILE = GOLDEN_DIRECTORY / "all_settings.toml"
CURRENT_COMMAND = (sys.executable, "-m", "manybuild")
CPU_VARIANT, GPU_VARIANT, FAILING_VARIANT = "cp312-42", "cp312-cu128-42", "cp312-undeclared"
ARTIFACT_SUFFIXES = (".whl", ".conda", ".gz")
PASSING_VARIANTS = ("--only", "*-42")
# A fixed author and date give the same commit hash on every machine, which stored manifests name.
GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_SYSTEM": os.devnull,
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2027-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}


class Scenario:
    """A committed copy of `project/` below `root`, and the documents that `command` has emitted."""

    def __init__(self, root, command=CURRENT_COMMAND):
        self.root, self.command, self.documents = root, command, []
        self.project_directory = root / "project"
        self.output_directory = self.project_directory / "dist"
        self.site_directory = root / "site"
        self.lock_file = self.project_directory / "manybuild.lock"
        self.times_file = self.project_directory / "manybuild.times"
        shutil.copytree(GOLDEN_DIRECTORY / "project", self.project_directory)
        (self.project_directory / ".gitignore").write_text("dist\nmanybuild.lock\n*.times\n")
        for arguments in (["init"], ["add", "--all"], ["commit", "--message=golden"]):
            subprocess.run(
                ["git", *arguments],
                cwd=self.project_directory,
                env=os.environ | GIT_ENVIRONMENT,
                capture_output=True,
                check=True,
            )

    def run_json(self, *arguments, name=None, status=0, env=None):
        """Run a command with `--json`, and record its output as `name` (default: the command)."""
        result = subprocess.run(
            [*self.command, *map(str, arguments), "--json"],
            cwd=self.project_directory,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, f"{arguments}\n{result.stdout}\n{result.stderr}"
        document = json.loads(result.stdout)
        self.documents.append((name or arguments[0], document))
        return document

    def record_files(self, name, directory, pattern):
        """Record each JSON or TOML file that matches `pattern` in `directory` as `name`."""
        paths = sorted(directory.glob(pattern))
        assert paths, f"no file in {directory} matches {pattern}"
        for path in paths:
            parse = json.loads if path.suffix == ".json" else tomllib.loads
            self.documents.append((name, parse(path.read_text())))

    def find_artifact(self, pattern):
        (path,) = self.output_directory.glob(pattern)
        return path


def run_scenario(root, command=CURRENT_COMMAND):
    """Run all commands in a new project below `root`, and return the Scenario."""
    scenario = Scenario(root, command)
    try:
        _run_planning_commands(scenario)
        _run_build_commands(scenario)
        _run_artifact_commands(scenario)
        _run_release_commands(scenario)
        _run_doctor(scenario)
        _run_generating_commands(scenario)
    finally:
        scenario.run_json("clean")
    return scenario


def serialize_recipes(scenario):
    """Return the recipes of both configurations by id, as `explain` prints them."""
    outputs = [
        scenario.run_json("explain"),
        scenario.run_json("explain", "--config", ALL_SETTINGS_FILE, env={"PASSED_VARIABLE": "1"}),
    ]
    return {entry["id"]: entry["recipe"] for output in outputs for entry in output["variants"]}


def _run_planning_commands(scenario):
    scenario.run_json("plan")
    scenario.run_json("plan", "--config", ALL_SETTINGS_FILE)
    serialize_recipes(scenario)
    scenario.run_json("lock", "--only", CPU_VARIANT)
    scenario.record_files("lock file", scenario.project_directory, "manybuild.lock")
    # The stored lock file pins one variant. The build solves all of them without a lock file.
    scenario.lock_file.rename(scenario.root / "manybuild.lock")
    scenario.run_json("diff", CPU_VARIANT, GPU_VARIANT, name="diff variants")

    configuration = scenario.project_directory / "manybuild.toml"
    committed_text = configuration.read_text()
    edited_text = committed_text.replace('["undeclared"]', '["7"]').replace("8.0+PTX", "9.0")
    configuration.write_text(edited_text)
    scenario.run_json("diff", "--base", "HEAD", "--expect", "*-7", name="diff --base", status=1)
    configuration.write_text(committed_text)


def _run_build_commands(scenario):
    output_directory = scenario.output_directory
    no_gpu = nvml.create_mock_gpu_env(scenario.root, gpu_count=0)
    scenario.run_json("build", "--profile", status=1, env=no_gpu)
    scenario.record_files("manifest", output_directory, "*.manifest.json")
    scenario.record_files("build record", output_directory, "logs/cp*.json")
    scenario.record_files("matrix record", output_directory, "logs/_matrix.json")
    scenario.record_files("profile", output_directory, "logs/profile.json")
    scenario.run_json("test", status=1, env=no_gpu)
    scenario.run_json("report", output_directory)
    scenario.run_json("diagnose", output_directory / f"logs/{FAILING_VARIANT}.log")
    environment = scenario.run_json("shell", "--only", FAILING_VARIANT)["environment"]
    for name in [name for name in environment if not name.startswith("MANYBUILD_")]:
        del environment[name]  # Inherited variables depend on the machine.
    scenario.run_json("ci", "times", name="ci times")
    scenario.record_files("times file", scenario.project_directory, "manybuild.times")
    # Measuring the shared cache would stat all of its files.
    scenario.run_json("cache", env={"MANYBUILD_CACHE": str(scenario.root / "empty-cache")})


def _run_artifact_commands(scenario):
    cpu_wheel = scenario.find_artifact("tiny-1.0-*.whl")
    gpu_wheel = scenario.find_artifact("tiny-1.0+cu128-*.whl")
    conda_package = scenario.find_artifact("*.conda")
    archive = scenario.find_artifact("*.tar.gz")
    for artifact in (gpu_wheel, conda_package, archive):
        scenario.run_json("inspect", artifact)
    mislabelled_wheel = scenario.root / gpu_wheel.name.replace("cu128", "cpu")
    shutil.copy(gpu_wheel, mislabelled_wheel)
    scenario.run_json("verify", cpu_wheel, conda_package, archive, mislabelled_wheel, status=1)
    scenario.run_json("diff", cpu_wheel, gpu_wheel, name="diff artifacts")
    logs = [scenario.root / "before.log", scenario.root / "after.log"]
    for level, log in enumerate(logs):
        log.write_text(f"cmake -DLEVEL={level} .\ng++ -O{level} -DLEVEL={level} -c a.cpp -o a.o\n")
    scenario.run_json("diff", *logs, name="diff logs")

    with zipfile.ZipFile(cpu_wheel) as wheel:
        sbom = wheel.read("tiny-1.0.dist-info/sboms/manybuild.cdx.json")
    scenario.documents.append(("sbom", json.loads(sbom)))
    with tarfile.open(archive) as tar:
        (name,) = (name for name in tar.getnames() if name.endswith("/BUILD-INFO.json"))
        scenario.documents.append(("archive build info", json.load(tar.extractfile(name))))


def _run_release_commands(scenario):
    output_directory, site_directory = scenario.output_directory, scenario.site_directory
    scenario.run_json("publish", output_directory, "--check", status=1)
    scenario.run_json("publish", output_directory, "--to", site_directory, *PASSING_VARIANTS)
    scenario.record_files("site entry", site_directory, "*.entry.json")
    scenario.record_files("site memo", site_directory, ".manybuild-memo.json")
    scenario.record_files("site root page", site_directory, "**/simple/index.json")
    scenario.record_files("site project page", site_directory, "**/simple/tiny/index.json")
    scenario.record_files("site repodata", site_directory, "conda/*/repodata.json")
    site_paths = [path.relative_to(site_directory) for path in site_directory.rglob("*")]
    scenario.documents.append(("site paths", dict.fromkeys(map(str, site_paths))))

    shard_directory = scenario.root / "shard"
    shutil.copytree(output_directory, shard_directory)
    (shard_directory / "damaged.whl.manifest.json").write_text("{")
    scenario.run_json("index", scenario.root / "merged", "--merge", shard_directory)


def _run_doctor(scenario):
    """Report on a machine with a GPU, and on an environment with the metadata of a torch."""
    prefix = scenario.root / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    files = {
        "torch/__init__.py": "def compiled_with_cxx11_abi(): return True\n",
        "torch/version.py": "__version__ = '2.9.0+cu128'\ncuda = '12.8'\nhip = None\n",
    }
    for name, text in files.items():
        (site_packages / name).parent.mkdir(exist_ok=True)
        (site_packages / name).write_text(text)
    one_gpu = nvml.create_mock_gpu_env(scenario.root, gpu_count=1)
    scenario.run_json("doctor", "--python", prefix / "bin/python", env=one_gpu)


def _run_generating_commands(scenario):
    scenario.run_json("image", "runtime", "--only", CPU_VARIANT)
    scenario.run_json("ci", "github", "--set=ci.install=./manybuild")
    scenario.run_json("ci", "gitlab", "--write", name="ci --write")
    scenario.run_json("completion", "bash")
    scenario.run_json("schema", "--link", name="schema --link")
    (unconfigured_project := scenario.root / "unconfigured").mkdir()
    (unconfigured_project / "CMakeLists.txt").write_text("project(tiny LANGUAGES CXX HIP)\n")
    (unconfigured_project / "kernel.hip").write_text("#include <hip/hip_runtime.h>\n")
    scenario.run_json("init", unconfigured_project)
    scenario.run_json("schema")
