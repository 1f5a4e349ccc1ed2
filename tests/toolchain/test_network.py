"""Mirrors and proxies, mocked by loopback servers that record the requested paths."""

import os
import re
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from manybuild.errors import ManybuildError
from manybuild.remote import credentials
from manybuild.toolchain import conda, network, requests
from manybuild.util import process


@contextmanager
def start_recording_server(tls_context=None):
    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requested_paths.append(self.path)
            self.send_error(404)

        do_HEAD = do_CONNECT = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.requested_paths = []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def recording_server():
    with start_recording_server() as server:
        yield server


def test_condarc_mirror_used_and_password_redacted(project, tmp_path, recording_server):
    (tmp_path / "condarc").write_text(
        f"channel_alias: http://me:hunter2@{recording_server.address}/conda"
    )
    result = project.write_config().run_command("build", env={"CONDARC": str(tmp_path / "condarc")})
    assert result.returncode == 1
    assert any(
        path.startswith("/conda/conda-forge/noarch/") for path in recording_server.requested_paths
    )
    log = (project.directory / "dist/logs/cp312.log").read_text()
    assert "hunter2" not in result.stderr + log


def test_https_proxy_used(project, recording_server):
    env = {
        "HTTPS_PROXY": f"http://{recording_server.address}",
        "https_proxy": f"http://{recording_server.address}",
    }
    assert project.write_config().run_command("build", env=env).returncode == 1
    assert "conda.anaconda.org:443" in recording_server.requested_paths


def test_pip_index_url_used(project_with_toolchains, recording_server):
    project_with_toolchains.write_setuptools_project().write_config(
        f'build.requires = ["absent-{recording_server.server_port}"]'
    )
    project_with_toolchains.run_build(
        env={"PIP_INDEX_URL": f"http://{recording_server.address}/simple"}, status=1
    )
    assert any(path.startswith("/simple/") for path in recording_server.requested_paths)


def test_requests_ca_bundle_passed_to_uv(tmp_path, monkeypatch):
    (tmp_path / "ca.pem").touch()
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    assert network.get_uv_environment()["SSL_CERT_FILE"] == str(tmp_path / "ca.pem")


def test_ca_bundle_is_trusted_by_conda_client_of_one_run_only(tmp_path, monkeypatch):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    command = [
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=mirror"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
        *("-out", certificate, "-keyout", key),
    ]
    subprocess.run(command, check=True, capture_output=True)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(certificate, key)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)

    def count_requests_in_run():
        with start_recording_server(tls_context) as server, process.Cancellation().activate():
            monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"https://{server.address}")
            with pytest.raises(ManybuildError):
                conda.solve_packages(requests.get_git_request(), tmp_path / "downloads")
            return len(server.requested_paths)

    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    assert count_requests_in_run() > 0
    assert "SSL_CERT_FILE" not in os.environ
    assert process.check_output(["sh", "-c", "printf %s $SSL_CERT_FILE"]) == ""
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    assert count_requests_in_run() == 0


def test_a_container_gets_only_the_credentials_of_configured_indexes(tmp_path, monkeypatch):
    (tmp_path / "uv").mkdir()
    (tmp_path / "uv/uv.toml").write_text("""
        publish-url = "https://upload.invalid"
        index = [{ name = "my-index", url = "https://index.invalid/simple" }]
    """)
    (tmp_path / "netrc").write_text(
        "machine index.invalid login me password needed-netrc\n"
        "machine upload.invalid login me password unused\n"
    )
    variables = {
        "XDG_CONFIG_HOME": str(tmp_path),
        "NETRC": str(tmp_path / "netrc"),
        "UV_INDEX_MY_INDEX_PASSWORD": "needed-variable",
        "UV_INDEX_OTHER_PASSWORD": "unused",
        "PIP_EXTRA_INDEX_URL": "https://me:unused@pip.invalid",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    env, mounted_files = credentials.get_download_settings()
    assert re.findall(r"needed-\w+|unused", repr(env)) == ["needed-variable", "needed-netrc"]
    assert [path.name for path in mounted_files if path.is_relative_to(tmp_path)] == ["uv.toml"]


def test_warm_cache_builds_offline(project_with_toolchains):
    project_with_toolchains.write_setuptools_project(
        setup='install_requires=["six"]'
    ).write_config().run_build()
    project_with_toolchains.write_files({"core.c": "int answer(void) { return 7; }\n"})
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        env = dict.fromkeys(["HTTPS_PROXY", "https_proxy", "ALL_PROXY"], proxy)
        assert project_with_toolchains.build_single_variant(env=env).answer == 7
