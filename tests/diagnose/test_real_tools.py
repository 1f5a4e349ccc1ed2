"""Diagnose each cause from the output of real tools."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import conda_tools
from support.failure_scripts import (
    EVIDENCE_CASES,
    FAILURE_SCRIPTS,
    FIXABLE_FAILURE_SCRIPTS,
    PRELUDE,
    SUCCESS_SCRIPTS,
)
from support.log_formats import (
    LINE_PREFIX_FORMATS,
    add_line_prefix,
    diagnose_text,
    generate_harmless_lines,
)
from support.planning import plan_recipes
from support.projects import EXAMPLE_DIRECTORY

from manybuild.cache.directory import Cache
from manybuild.diagnose.fixes import MISSING_VALUE_PLACEHOLDER
from manybuild.host import gpus
from manybuild.toolchain import requests, system
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.util.files import write_script

LEADING_NOISE, TRAILING_NOISE = (
    generate_harmless_lines(6000, seed=1),
    generate_harmless_lines(1500, seed=2),
)
# The same as in the test of torch variants, so that it is installed once.
TORCH_CONFIG = """
    matrix = { python = ["3.12"], accel = ["cuda-12.9"], torch = ["2.6.0"] }
    toolchain.torch-cuda = "12.4"
"""
CPU_TORCH_CONFIG = 'matrix = { python = ["3.12"], torch = ["2.6.0"] }\npackage.outputs = ["conda"]'
BAZEL_CONFIG = 'build = { backend = "bazel", targets = ["//:all"] }\ntoolchain.bazel = "6.6.0"'


def install_cuda_prefix(version):
    return EnvironmentManager(Cache.from_environment()).install_prefix(
        requests.get_libraries_request("x86_64", "2.28", version, ())
    )


@pytest.fixture
def run_scenario(toolchains, tmp_path, request):
    def run_script(name, script):
        environments, bin_directory, required_tool = (
            EnvironmentManager(Cache.from_environment()),
            tmp_path / "bin",
            name.split()[0],
        )
        (recipe,) = plan_recipes(TORCH_CONFIG).values()
        bin_directory.mkdir(exist_ok=True)
        write_script(
            bin_directory / "pip", f'exec {sys.executable} -m pip --isolated --no-cache-dir "$@"'
        )
        tools_prefix = environments.install_prefix(requests.get_toolchain_requests(recipe)["tools"])
        path_entries = [
            bin_directory,
            tools_prefix / "bin",
            Path(sys.executable).parent,
            "/usr/bin",
            "/bin",
        ]
        env = {"HOME": tmp_path, "LANG": "C.UTF-8", "GIT_CEILING_DIRECTORIES": tmp_path}
        env["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
        if "without a GPU" in name and gpus.get_nvidia_driver():
            pytest.skip("this machine has a driver")
        if required_tool in ("cuda", "torch"):
            cuda_home = install_cuda_prefix("12.8")
            gcc = conda_tools.install_conda_packages(
                "gcc_impl_linux-64 14.*", "gxx_impl_linux-64 14.*"
            )
            path_entries.insert(0, cuda_home / "bin")
            env |= {"CUDA": cuda_home / "targets/x86_64-linux", "CUDA_HOME": cuda_home}
            env["NVCC_CCBIN"] = next(gcc.glob("bin/*-g++"))
            env["CUDA_13"] = install_cuda_prefix("13.0") if "13" in name else ""
        if required_tool == "torch":
            venv = environments.install_environment(
                requests.get_python_request(recipe, ["setuptools", "torch>=2.9"])
            )
            write_script(bin_directory / "python_with_torch", f'exec {venv}/bin/python "$@"')
        if required_tool == "cpu-torch":
            (build,) = next(iter(plan_recipes(CPU_TORCH_CONFIG).values())).split_into_builds()
            prefix = environments.install_prefix(
                requests.get_toolchain_requests(build)["libraries"]
            )
            write_script(bin_directory / "python_with_torch", f'exec {prefix}/bin/python "$@"')
        if required_tool == "bazel":
            (build,) = plan_recipes(
                BAZEL_CONFIG, build_systems=("bazel",), name="greet", version="1"
            ).values()
            prefix = environments.install_prefix(requests.get_toolchain_requests(build)["bazel"])
            path_entries.append(prefix / "bin")
            env |= {"JAVA_HOME": prefix / "lib/jvm", "GREET": EXAMPLE_DIRECTORY.with_name("greet")}
        if required_tool == "rocm":
            request.getfixturevalue("rocm")
            write_script(
                bin_directory / "clang",
                f'exec {next(system.list_rocm_installations())[1].clang} "$@"',
            )
            env["HIP_PLATFORM"] = "amd"
        if "gold" in name and not shutil.which("ld.gold"):
            pytest.skip("this binutils has no gold")
        directory = tempfile.mkdtemp(dir=tmp_path)
        with socket.socket() as closed_socket:
            closed_socket.bind(("127.0.0.1", 0))
            env["CLOSED_ADDRESS"] = "{}:{}".format(*closed_socket.getsockname())
            env["PATH"] = os.pathsep.join(map(str, path_entries))
            return subprocess.run(
                ["sh", "-c", PRELUDE + script],
                cwd=directory,
                env={key: str(value) for key, value in env.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )

    return run_script


@pytest.mark.parametrize(
    ("cause", "name"),
    [
        pytest.param(cause, name, marks=[pytest.mark.slow] if "bazel" in name else [])
        for cause, scripts in FAILURE_SCRIPTS.items()
        for name in scripts
    ],
)
def test_failure_diagnosed_with_any_line_prefix(run_scenario, cause, name):
    result = run_scenario(name, FAILURE_SCRIPTS[cause][name])
    log = result.stdout
    assert result.returncode, log
    actual_findings = diagnose_text(log)
    assert [finding.cause for finding in actual_findings[:1]] == [cause], log
    line_number = actual_findings[0].line
    assert f"{line_number}: " in actual_findings[0].evidence
    assert MISSING_VALUE_PLACEHOLDER not in actual_findings[0].fix
    for prefix in LINE_PREFIX_FORMATS.values():
        assert diagnose_text(add_line_prefix(log, prefix))[0] == actual_findings[0]
    findings_in_noise = diagnose_text(
        add_line_prefix(LEADING_NOISE + log + TRAILING_NOISE, LINE_PREFIX_FORMATS["github"])
    )
    assert [finding.cause for finding in findings_in_noise] == [
        finding.cause for finding in actual_findings
    ]
    assert findings_in_noise[0].line == line_number + 6000


@pytest.mark.parametrize("name", EVIDENCE_CASES)
def test_evidence_contains_only_error_message(run_scenario, name):
    script, expected_texts, excluded_text = EVIDENCE_CASES[name]
    evidence = diagnose_text(run_scenario(name, script).stdout)[0].evidence
    assert [
        text for text in [*expected_texts, excluded_text] if text in evidence
    ] == expected_texts, evidence


@pytest.mark.parametrize("name", FIXABLE_FAILURE_SCRIPTS)
def test_suggested_fix_makes_build_succeed(run_scenario, name):
    fix = diagnose_text(run_scenario(name, FIXABLE_FAILURE_SCRIPTS[name]).stdout)[0].fix
    (setting,) = re.findall(r"\w+FLAGS=(?:'[^']+'|[\w-]+)", fix)
    result = run_scenario(name, f"export {setting}\n{FIXABLE_FAILURE_SCRIPTS[name]}")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", SUCCESS_SCRIPTS)
def test_successful_build_gives_no_finding(run_scenario, name):
    result = run_scenario(name, SUCCESS_SCRIPTS[name])
    assert result.returncode == 0, result.stdout
    assert diagnose_text(result.stdout) == [], result.stdout
    assert (
        diagnose_text(add_line_prefix(LEADING_NOISE + result.stdout, LINE_PREFIX_FORMATS["docker"]))
        == []
    )
