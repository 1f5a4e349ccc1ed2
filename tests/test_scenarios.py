"""Run the five scenarios of examples/README.md verbatim, and check their results."""

import json
import subprocess
import zipfile

from support.projects import Project, run_git

PAGE = "examples/README.md"


def test_adding_cuda_version(doc_runner):
    doc_runner.run_page(PAGE, "1.")


def test_new_abi_variant_leaks_flag_into_another(doc_runner):
    example = doc_runner.checkout / "examples/new-abi"
    with (example / "manybuild.toml").open("a") as config:
        config.write('[build]\nsecrets = ["UPLOAD"]\n')
    with (example / "CMakeLists.txt").open("a") as cmake_lists:
        cmake_lists.write('set(SEEN "$ENV{UPLOAD}" CACHE STRING "")\n')
    doc_runner.env["UPLOAD"] = "correct-horse"
    doc_runner.run_page(PAGE, "2.")

    with zipfile.ZipFile(doc_runner.home / "report.zip") as bundle:
        texts = {name.rpartition("/")[2]: bundle.read(name).decode() for name in bundle.namelist()}
    assert {"machine.md", "recipe.json", "build.log", "CMakeConfigureLog.yaml"} <= texts.keys()
    assert "SEEN:STRING=***" in texts["CMakeCache.txt"]
    assert not any("correct-horse" in text for text in texts.values())
    _, output = doc_runner.run_command(
        "manybuild diff --json dist/hello-1.0-*.whl dist/hello-1.0+*.whl"
    )
    changes_by_key = {change["key"]: change for change in json.loads(output)["changes"]}
    assert "_Z5hellov" in changes_by_key["hello/lib/libhello.so: exported"]["added"]
    assert "files" not in changes_by_key
    assert doc_runner.run_command("manybuild diff --base HEAD --expect '*precxx11'")[0] == 0


def test_jobs_as_axes_and_rules(doc_runner):
    doc_runner.run_page(PAGE, "3.")
    dist = doc_runner.working_directory / "dist"
    with zipfile.ZipFile(next(dist.glob("*clang*-manylinux_2_28_*.whl"))) as wheel:
        assert b"clang version 19" in wheel.read("saxpy/lib/libsaxpy.so")
    assert list(dist.glob("*address-cp312-cp312-linux_x86_64.whl"))
    assert "100% tests passed" in (dist / "logs/cpp.log").read_text()


def test_old_cxx_standard_and_outdated_submodule(doc_runner):
    doc_runner.run_page(PAGE, "4.")
    project = Project(doc_runner.working_directory)
    run_git(project.directory / "third_party/units", "checkout", "HEAD~")
    assert "step build" not in project.build_single_variant(status=1).log
    assert (
        "**submodule-missing**" in project.run_command("doctor").stdout.partition("### Machine")[0]
    )

    # The log of a build without manybuild shows the same error for every file.
    log = project.run_command("shell", "--fresh", "-c", "g++ -c *.cpp 2>&1").stdout
    assert log.count("length.hpp: No such file") == 3
    diagnosis_json = subprocess.check_output(
        ["manybuild", "diagnose", "-", "--json"], input=log, text=True, env=doc_runner.env
    )
    assert [finding["cause"] for finding in json.loads(diagnosis_json)["findings"]] == [
        "submodule-missing"
    ]


def test_vendor_script_wrapping_bazel(doc_runner):
    doc_runner.run_page(PAGE, "5.")
