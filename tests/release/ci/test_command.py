import codecs
import json
import re
from types import SimpleNamespace

import pytest
import yaml
from support.pipelines import PIPELINE_FILES
from support.projects import SCIKIT_BUILD_PYPROJECT, Project

from manybuild.artifacts import build_record
from manybuild.ci import install_source
from manybuild.toolchain import lockfile
from manybuild.toolchain.requests import CondaRequest
from manybuild.util.versioned_file import write_json

ACCEL_MATRIX = 'matrix.accel = ["cpu", "cuda-12.8"]\n'


@pytest.fixture(autouse=True)
def _configure_project(project):
    project.write_files({"pyproject.toml": SCIKIT_BUILD_PYPROJECT}).write_config(ACCEL_MATRIX)


def list_matrix_rows(workflow):
    jobs = yaml.safe_load(workflow)["jobs"].values()
    return [
        row for job in jobs if "strategy" in job for row in job["strategy"]["matrix"]["include"]
    ]


@pytest.mark.parametrize("system", PIPELINE_FILES)
def test_check_fails_until_file_regenerated(system, project, run_ci):
    path = project.directory / PIPELINE_FILES[system]
    assert "missing" in run_ci(system, "--check", status=1)
    run_ci(system, "--write")
    assert path.read_text() == run_ci(system) == json.loads(run_ci(system, "--json"))["text"]
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert json.loads(run_ci(system, "--check", "--json"))["files"][0]["status"] == "up to date"

    project.write_config(ACCEL_MATRIX.replace("12.8", "13.0"))
    original_bytes, output = path.read_bytes(), run_ci(system, "--check", status=1)
    assert re.search(r"^\+.*cu130", output, re.MULTILINE)
    assert f"manybuild ci {system} '{project.directory}' --write" in output
    assert path.read_bytes() == original_bytes
    run_ci(system, "--write")
    run_ci(system, "--check")


def test_foreign_file_not_overwritten(project, run_ci):
    project.write_files({"Jenkinsfile": "node { sh 'make' }\n"})
    assert "ci.files" in run_ci("jenkins", "--write", status=2)
    assert (project.directory / "Jenkinsfile").read_text() == "node { sh 'make' }\n"

    other_project = Project(project.directory / "other").write_files(
        {"pyproject.toml": SCIKIT_BUILD_PYPROJECT}
    )
    project.commit_all()
    run_ci("gitlab", "--write")
    assert "for this project" in run_ci(
        "gitlab", "--write", directory=other_project.directory, status=2
    )
    other_project.write_config('ci.files.gitlab = "ci/other.yml"')
    run_ci("gitlab", "--write", directory=other_project.directory)
    assert "manybuild build other --shard" in (project.directory / "ci/other.yml").read_text()


def test_pinned_action_version_preserved(project, run_ci):
    run_ci("github", "--write")
    path, pin = project.directory / PIPELINE_FILES["github"], f"checkout@{'a' * 40} # v7"
    path.write_text(re.sub(r"checkout@v\d+", pin, path.read_text()))
    run_ci("github", "--check")
    project.write_config(ACCEL_MATRIX + "ci.timeout = 30")
    run_ci("github", "--write")
    assert set(re.findall(r"checkout@.*", path.read_text())) == {pin}


def test_github_workflow_contains_the_install_source(project, run_ci, monkeypatch):
    def write_workflow():
        run_ci("github", "--write")
        workflow = yaml.safe_load((project.directory / PIPELINE_FILES["github"]).read_text())
        return workflow["jobs"]["check"]["steps"][2]["env"]["MANYBUILD_SOURCE"]

    monkeypatch.delenv("MANYBUILD_SOURCE")
    assert "ci.install is not set" in run_ci("github", "--write", status=2)
    origin = {"url": "https://host/m", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    with monkeypatch.context() as patch:
        distribution = SimpleNamespace(read_text=lambda name: json.dumps(origin))
        patch.setattr(install_source.metadata, "distribution", lambda name: distribution)
        assert write_workflow() == "git+https://host/m@abc"
    assert write_workflow() == "git+https://host/m@abc"
    monkeypatch.setenv("MANYBUILD_SOURCE", "git+https://me:token@host/m")
    run_ci("github", "--check")
    assert write_workflow() == "${{ secrets.MANYBUILD_SOURCE }}"


def test_target_options_accept_a_url_as_key(project, run_ci):
    project.write_config("""
        ci.publish = "https://host.invalid/legacy/"
        ci.check-url."https://host.invalid/legacy/" = "https://host.invalid/index/"
    """)
    assert run_ci("gitlab").count("/legacy/ --check-url=https://host.invalid/index/") == 2


def test_options_forwarded_to_all_commands(project, run_ci):
    project.write_files({"ci/other.toml": (project.directory / "manybuild.toml").read_text()})
    options = ["--config", project.directory / "ci/other.toml", "--set", "ci.install=./m.whl"]
    text = run_ci("gitlab", *options, "--only", "*-cpu")
    commands = re.findall(r"manybuild (?:build|diff|publish|ci gitlab) .*", text.partition("\n")[2])
    assert len(commands) == 4
    expected_options = " --config=ci/other.toml --set=ci.install=./m.whl --only='*-cpu'"
    assert all(expected_options in command for command in commands)
    assert "cu128" not in text
    assert "-- ./m.whl\n" in text


def test_only_publish_job_has_oidc_permission(project, run_ci):
    def get_permissions(extra_config=""):
        project.write_config(f'ci.publish = ["pypi"]\n{extra_config}')
        workflow = yaml.safe_load(run_ci("github"))
        assert workflow["permissions"] == {"contents": "read"}
        github_permissions = {
            name: j["permissions"] for name, j in workflow["jobs"].items() if "permissions" in j
        }
        return github_permissions, yaml.safe_load(run_ci("gitlab"))["publish"].get("id_tokens")

    assert get_permissions() == (
        {"publish": {"contents": "read", "id-token": "write"}},
        {"PYPI_ID_TOKEN": {"aud": "pypi"}, "SIGSTORE_ID_TOKEN": {"aud": "sigstore"}}
        | {f"PYPI_ID_TOKEN_{number}": {"aud": "pypi"} for number in range(2, 7)},
    )
    secrets = 'ci.publish-secrets = ["UV_PUBLISH_TOKEN"]'
    assert get_permissions(secrets) == ({}, None)
    private_server = '[[rule]]\nadd.ci.publish = ["https://example.org/legacy/"]'
    assert get_permissions(f"{secrets}\n{private_server}") == get_permissions()


def test_aarch64_runner_depends_on_locked_platforms(project, run_ci):
    project.write_config('matrix.arch = ["aarch64"]')

    def get_runner(*platforms):
        tool_requests = [
            CondaRequest(part="tools", platform=p, glibc="2.28", specs=()) for p in platforms
        ]
        if tool_requests:
            lockfile.write_lockfile(
                project.directory / "manybuild.lock",
                lockfile.Lockfile({r: [] for r in tool_requests}, {}),
            )
        return yaml.safe_load(run_ci("github"))["jobs"]["build"]["runs-on"]

    assert get_runner() == "ubuntu-24.04-arm"
    assert get_runner("linux-64") == "ubuntu-24.04"
    assert get_runner("linux-64", "linux-aarch64") == "ubuntu-24.04-arm"


def test_large_matrix_fits_github_job_limit(project, run_ci):
    image_names = json.dumps([f"image{number}" for number in range(300)])
    project.write_config(f"""
        matrix.accel = ["cuda-12.8"]
        matrix.flavor = {image_names}
        toolchain.image = "{{flavor}}"
        test.gpu-command = "true"
        ci.gpu-runner = "h100"
    """)
    assert len(list_matrix_rows(run_ci("github"))) == 256
    assert "the limit for GitHub is 256" in run_ci("github", "--set", "ci.shards=200", status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ci.timeout = 361", "GitHub cancels a job on hosted runners after 360"),
        ('ci.runner = "${{{{ secrets.X }}}}"', "ci.runner has the invalid value"),
        ('ci.secrets = ["A B"]', "ci.secrets has the invalid value"),
        ("ci.env.SHARD = 1", "are reserved"),
        ('ci.tags = ["v[0-9]"]', "ci.tags has the invalid value"),
        ('ci.tags = []\nci.publish = "site"', "nothing would be published"),
        ('ci.publish = "pypi"', "+cpu in its version, which PyPI rejects"),
        ('ci.install = "git+https://me:token@host/m"', "MANYBUILD_SOURCE"),
        ('ci.runner = "{accel}"\nci.shards = 1', "require 2 runner configurations"),
        ('[[rule]]\nwhen.accel = "cpu"\nci.shards = 1', "applies to the whole pipeline"),
        ('ci.files.github = "../outside.yml"', "is not a file within"),
        ('ci.publish = "site"\nci.max-size.stie = "1GB"', "Did you mean site"),
        ('ci.publish = "site"\nci.check-url.site = "https://host/"', "that --check-url applies to"),
        ('ci.files.gihtub = "a.yml"', "Did you mean github"),
    ],
)
def test_invalid_ci_settings_rejected(project, run_ci, text, message):
    project.write_config(ACCEL_MATRIX + text)
    assert message in run_ci("github", "--write", status=2)
    assert not (project.directory / ".github").exists()


def test_recorded_times_rebalance_shards(project, run_ci):
    project.write_config('matrix.accel = ["cpu", "cuda-12.8", "cuda-13.0"]\nci.shards = 2')
    assert "records no build" in run_ci("times", status=2)

    def write_record(variant_id, seconds, error=None):
        entry = build_record.BuildRecord(
            project="tiny", id=variant_id, axes={}, status="built", seconds=seconds, error=error
        )
        write_json(build_record.get_record_path(project.directory / "dist", variant_id), entry)

    assert "cpu cu1" in list_matrix_rows(run_ci("github"))[0]["name"]
    write_record("cp312-cpu", 5000.4)
    write_record("cp312-cu128", 60)
    run_ci("times")
    write_record("cp312-cpu", 2, error="it failed")
    write_record("cp312-cu130", 70)
    assert '"cp312-cpu": 5000,' in run_ci("times", "--json")
    assert [row["name"] for row in list_matrix_rows(run_ci("github"))] == [
        "build 1/2 cpu",
        "build 2/2 cu128 cu130",
    ]
    assert [v["id"] for v in project.run_plan("--shard", "1/2")["variants"]] == ["cp312-cpu"]
