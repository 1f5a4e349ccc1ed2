import json
import socket
import sys
import zipfile

import pytest
from msgspec import structs
from support.planning import plan_recipes
from support.projects import run_manybuild

from manybuild.compat.release_database import ReleaseDatabase
from manybuild.config import load
from manybuild.diagnose.anonymize import Redactor
from manybuild.doctor import system_info
from manybuild.doctor.system_info import InstalledTool, TorchInfo
from manybuild.host.gpus import Gpu, NvidiaDriver


@pytest.fixture
def listening_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def create_proxy_env(port):
    address = f"http://127.0.0.1:{port}"
    names = ("CONDA_CHANNEL_ALIAS", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "HTTPS_PROXY")
    return dict.fromkeys(names, address) | {"UV_HTTP_RETRIES": "0"}


def test_report_lists_conflicts_first_without_network_access(project, tmp_path, listening_socket):
    project.write_files(
        {"a.c": "version https://git-lfs.github.com/spec/v1\n"}
    ).write_config().commit_all()
    env = {
        "HOME": str(tmp_path),
        "CUDA_HOME": f"{tmp_path}/no|`cuda`",
        "CFLAGS": "-DAPI_KEY=hunter22",
    }
    result = project.run_command(
        "doctor", env=env | create_proxy_env(listening_socket.getsockname()[1])
    )
    conflicts_section, _, system_section = result.stdout.partition("### Machine")
    assert "**lfs-pointer**" in conflicts_section
    assert "**cuda-toolkit-missing**" in conflicts_section
    assert "| CUDA_HOME | `` ~/no\\|`cuda` `` |" in system_section
    assert "| git | `2." in system_section
    assert str(tmp_path) not in result.stdout
    assert "hunter22" not in result.stdout
    with pytest.raises(BlockingIOError):
        listening_socket.accept()


def test_report_outside_project_includes_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.6.0+cu118'\ncuda = '11.8'\n")
    (tmp_path / "torch/__init__.py").write_text("def compiled_with_cxx11_abi(): return False")
    arguments = ("doctor", tmp_path, "--json", "--python", sys.executable)
    report = json.loads(run_manybuild(*arguments, env={"PYTHONPATH": str(tmp_path)}).stdout)
    assert list(report["machine"]["torch"].values()) == ["2.6.0+cu118", "cuda-11.8", "pre-cxx11"]


def test_unreachable_sources_fail_network_check(project, toolchains):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        env = create_proxy_env(closed_socket.getsockname()[1])
        result = project.write_config().run_command("doctor", "--network", "--json", env=env)
    assert result.returncode == 1
    assert [bool(error) for error in json.loads(result.stdout)["sources"].values()] == [True, True]


def test_system_conflicts_detected(tmp_path):
    compatible_system = structs.replace(
        system_info.collect_system_info(
            tmp_path, None, TorchInfo(version="2.7.0", accel="cuda-12.8", abi="cxx11")
        ),
        executables={"gcc": InstalledTool("13.2.0", "/usr/bin/gcc")},
        cuda=[InstalledTool("12.6", "/usr/local/cuda")],
        driver=NvidiaDriver("550", "12.4", [Gpu("P100", "6.0")]),
        env_vars={},
    )

    def list_causes(**overrides):
        conflicts = system_info.find_system_conflicts(
            structs.replace(compatible_system, **overrides),
            ReleaseDatabase(load.parse_config({}, "")),
        )
        return [finding.cause for finding in conflicts]

    assert list_causes() == []
    assert list_causes(executables={"gcc": InstalledTool("15.1.0", "gcc")}) == [
        "host-compiler-unsupported"
    ]
    assert list_causes(cuda=[InstalledTool("13.0", "/usr/local/cuda")]) == [
        "cuda-arch-unsupported",
        "cuda-version-mismatch",
        "driver-too-old",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "fetching https://me:s3cr3tvalue@host/x",
        "https://host/x?a=1&access_token=s3cr3tvalue",
        "HF_TOKEN:STRING=s3cr3tvalue",
        '"DB_PASSWORD": "s3cr3tvalue"',
        "Authorization: Basic s3cr3tvalue",
        "ghp_s3cr3tvalue" + "x" * 20,
        "declared-s3cr3tvalue",
    ],
)
def test_redactor_removes_secrets_and_preserves_errors(text, monkeypatch):
    monkeypatch.setenv("PLAIN_NAME", "declared-s3cr3tvalue")
    redact = Redactor(plan_recipes('build.secrets = ["PLAIN_NAME"]').values())
    assert "s3cr3tvalue" not in redact(text)
    assert redact(error := "error: expected ';' before '}' token: tokenizer.cpp") == error


def test_bundle_includes_lock_and_log_from_custom_output(project, tmp_path):
    project.write_config().write_files(
        {"manybuild.lock": "version = 1", "out/logs/cp312.log": "text"}
    )
    project.run_command("doctor", "--bundle", tmp_path / "a.zip", "-o", project.directory / "out")
    with zipfile.ZipFile(tmp_path / "a.zip") as bundle:
        assert bundle.read("cp312/build.log") == b"text"
        assert bundle.read("manybuild.lock") == b"version = 1"
