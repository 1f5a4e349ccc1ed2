"""The API functions that build nothing. Each returns its result, and prints nothing."""

import json
import logging
import subprocess
import sys
import threading
import zipfile

import pytest
from support import nvml

from manybuild import api
from manybuild.cache.directory import Cache
from manybuild.compat.cuda_driver import is_cuda_supported
from manybuild.project.locate import get_project_cache_key

CONFIG = 'matrix.accel = ["cpu", "cuda-13.0"]\nbuild.gpu-archs = ["9.0"]\n'


@pytest.fixture(autouse=True)
def _assert_no_output(capfd):
    yield
    assert tuple(capfd.readouterr()) == ("", "")


@pytest.fixture
def options(project):
    return api.PlanOptions(project=project.write_config(CONFIG).directory)


@pytest.fixture
def library(tmp_path):
    source = tmp_path / "tiny.c"
    source.write_text('#include <stdio.h>\nint greet(void) { return puts("hi"); }\n')
    path = tmp_path / "libtiny.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-rpath,/opt/x", source, "-o", path], check=True)
    return path


@pytest.mark.parametrize("convert_path", [str, lambda path: path], ids=["str", "Path"])
def test_plan_accepts_str_and_path(options, convert_path):
    selection = api.plan_matrix(
        api.PlanOptions(
            project=convert_path(options.project),
            config=convert_path(options.project / "manybuild.toml"),
            only="*-cu130",
            overrides=["build.cxx-standard=20"],
        )
    )
    assert [(r.id, r.build.cxx_standard) for r in selection.recipes] == [("cp312-cu130", 20)]
    assert len(selection.full_plan.variants) == 2
    assert selection.lock_file == options.project / "manybuild.lock"


def test_options_are_immutable_and_validated():
    globs = ["cp312-*"]
    options = api.PlanOptions(only=globs)
    globs.clear()
    assert options.only == ("cp312-*",)
    with pytest.raises(AttributeError):
        options.only = ()
    with pytest.raises(api.UsageError, match=r"invalid shard \(0, 2\)"):
        api.PlanOptions(shard=(0, 2))


def test_plan_logs_to_configured_logger(options, caplog):
    with caplog.at_level(logging.INFO, "manybuild"):
        api.plan_matrix(options)
    assert "selected 2 of 2 variants" in caplog.text


def test_local_plan_reports_decisions_as_events(options, tmp_path, monkeypatch):
    for name, value in nvml.create_mock_gpu_env(tmp_path, gpu_count=0).items():
        monkeypatch.setenv(name, value)
    script = """
import sys
from manybuild import api
options = api.PlanOptions(project=sys.argv[1], local=api.LocalOptions(python=sys.executable))
events = []
(recipe,) = api.plan_matrix(options, on_event=events.append).recipes
assert recipe.axes["accel"] == "cpu"
assert "no NVIDIA GPU was found" in events[0].message
"""
    assert subprocess.run([sys.executable, "-c", script, options.project]).returncode == 0


@pytest.mark.parametrize(
    ("cuda_version", "runs_machine_code", "runs_ptx"),
    [("11.8", True, True), ("12.4", True, True), ("12.8", True, False), ("13.0", False, False)],
)
def test_driver_supports_newer_minor_version_without_ptx(cuda_version, runs_machine_code, runs_ptx):
    assert is_cuda_supported(cuda_version, "12.4") == runs_machine_code
    assert is_cuda_supported(cuda_version, "12.4", needs_ptx_jit=True) == runs_ptx


def test_explain_returns_origins(project):
    project.write_config(CONFIG + '[[rule]]\nwhen.accel = "cuda"\nbuild.cxx-standard = 20\n')
    _, explanation = api.explain_variants(api.PlanOptions(project=project.directory))
    settings = {setting.key: setting for setting in explanation.settings}
    standard = settings["build.cxx-standard"]
    assert (standard.value, standard.origin) == (20, "rule 1")
    assert standard.detailed_origin == "rule 1 (accel cuda)"
    assert (standard.is_static_default, settings["build.before"].is_static_default) == (False, True)


def test_inspect_and_verify_library(library):
    inspection = api.inspect_artifact(str(library))
    (binary,) = inspection.artifact.binaries
    assert binary.rpaths == ("/opt/x",)
    assert inspection.compatibility.min_glibc
    assert sum(inspection.size_breakdown.values()) == library.stat().st_size

    result = api.verify_artifact(str(library))
    assert not result.passed
    assert any("/opt/x" in finding.evidence for finding in result.findings)
    assert [r.path for r in api.verify_artifacts([library, library.parent, library])] == [library]
    with pytest.raises(api.UsageError, match="is not a directory"):
        api.verify_artifact(library, against=library)


def test_diagnose_returns_findings(tmp_path):
    source, log = tmp_path / "tiny.c", tmp_path / "build.log"
    source.write_text("#include <absent.h>\n")
    log.write_bytes(subprocess.run(["cc", "-E", source], capture_output=True).stderr)
    (finding,) = api.diagnose_log(log)
    assert "absent.h" in finding.evidence
    with pytest.raises(api.UsageError, match="cannot read"):
        api.diagnose_log(tmp_path / "absent.log")


def test_diff_compares_variants_and_revisions(project, options):
    result = api.diff_pair("cp312-cpu", "cp312-cu130", options)
    assert result.kind == "variants"
    assert any("9.0" in change.added for change in result.changes)

    project.commit_all()
    project.write_config(CONFIG.replace("13.0", "12.8"))
    changes = api.diff_revision("HEAD", options)
    assert (changes.added, changes.removed) == (["cp312-cu128"], ["cp312-cu130"])


def test_init_writes_config_once_and_schema_links_it(project):
    project.write_files({"setup.py": ""})
    assert api.init_config(project.directory, dry_run=True).file is None
    result = api.init_config(str(project.directory))
    assert result.file.read_text() == result.text
    with pytest.raises(api.UsageError, match="already exists"):
        api.init_config(project.directory)

    link = api.link_schema(str(result.file))
    assert link.config_file.read_text() == f"#:schema ./{link.schema_file.name}\n{result.text}"
    assert "matrix" in json.loads(link.schema_file.read_text())["properties"]


def test_bug_report_contains_summary_and_recipes(options, tmp_path):
    doctor_options = api.DoctorOptions(plan=options)
    assert api.check_system(doctor_options).checkout["variants"] == "cp312-cpu cp312-cu130"
    member_names = api.write_bug_report(tmp_path / "report.zip", "summary", doctor_options)
    assert "cp312-cpu/recipe.json" in member_names
    with zipfile.ZipFile(tmp_path / "report.zip") as bundle:
        assert bundle.read("machine.md") == b"summary"


def test_clean_waits_for_lock_and_removes_selected_variant(options):
    cache = Cache.from_environment()
    work_directory = cache.builds_directory / get_project_cache_key(str(options.project))
    for name in ("cp312-cpu", "cp312-cu130"):
        (work_directory / name).mkdir(parents=True)
    is_locked, is_waiting = threading.Event(), threading.Event()

    def hold_lock():
        with cache.acquire_lock("cache"):
            is_locked.set()
            is_waiting.wait(60)

    thread = threading.Thread(target=hold_lock)
    thread.start()
    is_locked.wait(60)
    selection = api.PlanOptions(project=options.project, only=["*-cpu"])
    removed_paths = api.clean_cache(selection, on_event=lambda _: is_waiting.set())
    thread.join()
    assert is_waiting.is_set()
    assert removed_paths == (work_directory / "cp312-cpu",)
    assert (work_directory / "cp312-cu130").exists()


def test_prune_accepts_zero_bytes(options):
    cache = Cache.from_environment()
    key = get_project_cache_key(str(options.project))
    with cache.acquire_lock(f"project-{key}"):
        (cache.builds_directory / key).mkdir(parents=True)
        (cache.builds_directory / key / "log").write_bytes(b"x" * 10_000)
    assert api.get_cache_usage().total_bytes >= 10_000
    assert api.prune_cache("1GB") == ()
    assert api.prune_cache(0) == (cache.builds_directory / key,)
    assert api.get_cache_usage().total_bytes == 0
