"""`publish --to pypi`, against a loopback server with PyPI's rules."""

import base64
import io
import json
import tarfile
import zipfile
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from packaging.version import Version
from support.pypi_server import (
    StoredFile,
    StoredProject,
    UploadToken,
    redirect_services,
    serve_pypi,
)
from support.releases import write_fake_wheel

from manybuild.cli.main import main
from manybuild.index.entries import IndexEntry
from manybuild.publish import attestations, credentials, pypi_rules, trusted_publishing
from manybuild.publish.index_server import ServerTarget
from manybuild.publish.pypi_files import find_violations
from manybuild.publish.pypi_projects import IndexFile, ProjectPage, check_project

PROJECT_NAMES = ["tiny", "tiny-cu128", "tiny-cu130"]
CONFIGURATION = """
matrix.accel = ["cpu", "cuda-12.8", "cuda-13.0"]
package.naming = "suffix"
package.default.accel = "cpu"
"""


@pytest.fixture
def server(monkeypatch):
    """The server has all three projects, and this process is a GitHub job."""
    with serve_pypi() as server:
        redirect_services(server.url, monkeypatch.setattr)
        server.projects = {name: StoredProject() for name in PROJECT_NAMES}
        for name, value in server.get_github_variables().items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def publish(release_project, server, capfd):
    release_project.write_config(CONFIGURATION).write_release()

    def run_publish(*options, status=0):
        capfd.readouterr()
        arguments = [
            release_project.dist,
            "--project",
            release_project.project.directory,
            "--to=pypi",
            *options,
        ]
        exit_status, output = main(["publish", *map(str, arguments)]), "".join(capfd.readouterr())
        assert exit_status == status, output
        assert "pypi-" not in output
        return output

    return run_publish


def use_gitlab(server, monkeypatch, *variable_names):
    id_tokens = {name: {"aud": name.partition("_")[0].lower()} for name in variable_names}
    for name, value in server.get_gitlab_variables(id_tokens).items():
        monkeypatch.setenv(name, value)


def add_file(project, name, version, *, age=timedelta(0), size=1):
    project.files[name] = StoredFile(Version(version), "0" * 64, size, datetime.now(UTC) - age)


def list_attested(server):
    return [file.is_attested for p in server.projects.values() for file in p.files.values()]


def test_one_identity_token_publishes_all_files_and_a_dry_run_uses_none(
    publish, server, monkeypatch
):
    use_gitlab(server, monkeypatch, "PYPI_ID_TOKEN")
    publish("--dry-run")
    assert not server.used_token_ids
    assert "no identity token in SIGSTORE_ID_TOKEN" in publish()
    assert (list_attested(server), server.tokens) == ([False] * 3, {})
    assert "already there 3" in publish()  # A second exchange would fail.


@pytest.mark.parametrize("system", ["github", "gitlab"])
def test_token_is_renewed_before_it_expires(system, publish, server, monkeypatch):
    if system == "gitlab":
        use_gitlab(server, monkeypatch, "PYPI_ID_TOKEN", "PYPI_ID_TOKEN_2", "SIGSTORE_ID_TOKEN")
    server.upload_seconds = 301
    monkeypatch.setattr(trusted_publishing, "time", SimpleNamespace(monotonic=lambda: server.clock))
    publish()
    assert (list_attested(server), len(server.used_token_ids), server.tokens) == ([True] * 3, 2, {})


def test_each_run_creates_the_pending_project_and_the_last_uploads(publish, server):
    server.projects.clear()
    assert "no projects tiny, tiny-cu128, tiny-cu130" in publish("--dry-run", status=1)
    assert "add a trusted publisher" in publish(status=1)
    server.pending_project = "tiny"
    assert "PyPI has none named tiny-cu128, tiny-cu130\n" in publish(status=1)
    server.pending_project = "tiny-cu128"
    assert "PyPI has none named tiny-cu130\n" in publish(status=1)
    assert (server.uploads, server.tokens) == ([], {})
    server.pending_project = "tiny-cu130"
    publish("--dry-run")
    publish()
    assert len(server.uploads) == 3


@pytest.mark.parametrize(
    ("issuer", "domain"), [("pypi", b"pypi.org"), ("testpypi", b"test.pypi.org")]
)
def test_pypi_token_is_sent_only_to_its_issuer(issuer, domain, monkeypatch):
    macaroon = bytes([2, 1, len(domain)]) + domain + b"\x02\x24identifier"
    token = {"UV_PUBLISH_TOKEN": f"pypi-{base64.urlsafe_b64encode(macaroon).decode()}"}
    urls = pypi_rules.UPLOAD_URLS | {"private": "http://127.0.0.1/legacy/"}
    for private_login in ({}, {"UV_PUBLISH_USERNAME": "me", "UV_PUBLISH_PASSWORD": "secret"}):
        for name, value in (token | private_login).items():
            monkeypatch.setenv(name, value)
        actual = {target: credentials.select_credentials(url) for target, url in urls.items()}
        assert actual == {"pypi": {}, "testpypi": {}, "private": private_login} | {issuer: token}


def test_token_of_another_server_does_not_disable_trusted_publishing(publish, server, monkeypatch):
    monkeypatch.setenv("UV_PUBLISH_TOKEN", "token-of-a-private-server")
    publish()
    assert list_attested(server) == [True] * 3


def test_project_outside_the_token_scope_stops_all_uploads(publish, server, monkeypatch):
    server.projects["tiny-cu130"].has_publisher = False
    assert "PyPI denies uploads to tiny-cu130: 403" in publish(status=1)
    monkeypatch.setenv("UV_PUBLISH_TOKEN", "pypi-api-token")
    server.tokens["pypi-api-token"] = UploadToken({"tiny", "tiny-cu130"})
    assert "PyPI denies uploads to tiny-cu128: 403" in publish(status=1)
    assert not server.uploads
    server.projects.clear()
    server.tokens["pypi-api-token"] = UploadToken(None)
    publish()
    assert list_attested(server) == [False] * 3


def test_project_state_is_checked_before_the_first_upload(publish, server):
    first, second, third = server.projects.values()
    old_wheel = "tiny_cu130-1.0.0-py2-none-any.whl"
    first.status = "archived"
    add_file(second, "tiny_cu128-0.1.tar.gz", "0.1", age=timedelta(days=99), size=(10 << 30) - 1)
    add_file(third, old_wheel, "1.0.0", age=timedelta(days=14, seconds=1))
    add_file(third, "tiny_cu130-0.1-py2.7.egg", "0.1", age=timedelta(days=99))
    findings = json.loads(publish("--json", status=1))["findings"]
    expected = ["tiny is archived", "limit of 10,737,418,240", "new files for 14 days"]
    assert all(text in f["evidence"] for text, f in zip(expected, findings, strict=True))
    assert (server.uploads, server.used_token_ids) == ([], set())

    first.status, second.max_total_size = "active", 20 << 30
    add_file(third, old_wheel, "1.0.0", age=timedelta(days=13))
    publish("--max-project-size=20GiB")
    assert len(server.uploads) == 3


def test_second_sdist_of_a_release_is_rejected():
    page = ProjectPage([IndexFile("tiny-1.0.0.tar.gz", "")])

    def check_file(name):
        entry = IndexEntry(file=name, sha256="", size=1, listing="simple/tiny")
        return ["one sdist" in f.evidence for f in check_project("tiny", page, [entry], None)]

    assert check_file("tiny-1.0.tar.gz") == [True]
    assert check_file("tiny-1.1.tar.gz") == check_file("tiny-1.0-py3-none-any.whl") == []


def test_overstated_size_limit_fails_the_first_upload(publish, server, release_project):
    largest = max(release_project.dist.glob("*.whl"), key=lambda path: path.stat().st_size)
    for project in server.projects.values():
        project.max_file_size = largest.stat().st_size - 1
    assert "File too large" in publish("--max-size=1GiB", status=1)
    assert (server.uploads, server.tokens) == ([], {})


def test_file_that_uv_would_skip_stops_all_uploads(server, tmp_path):
    paths = [write_fake_wheel(tmp_path, name, "1.0") for name in ("tiny", "Other")]
    entries = [IndexEntry(file=path.name, sha256="", size=1, listing="simple") for path in paths]
    target = ServerTarget(server.url, f"{server.url}/empty/", tmp_path, None)
    (finding,) = target.plan_upload(entries).findings
    assert "expected `other-1.0-py3-none-any.whl`" in finding.evidence
    assert not target.plan_upload(entries[:1]).findings


def test_signing_failure_stops_all_uploads(publish, server, monkeypatch):
    def raise_error():
        raise ConnectionError("no route")

    monkeypatch.setattr(attestations, "ClientTrustConfig", SimpleNamespace(production=raise_error))
    assert "cannot sign attestations" in publish(status=1)
    assert not server.uploads
    monkeypatch.setenv("UV_PUBLISH_NO_ATTESTATIONS", "1")
    publish()
    assert list_attested(server) == [False] * 3


def test_before_tag_accepts_a_local_version_but_not_a_label(publish, release_project):
    release_project.write_release("1.1.dev2+g1234567", fresh=True)
    assert "rejects local versions" in publish("--check", status=1)
    publish("--check", "--before-tag")
    assert "requires --check" in publish("--before-tag", status=2)
    release_project.write_config().write_release("1.1.dev2+g1234567", fresh=True)
    assert "rejects local versions" in publish("--check", "--before-tag", status=1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"version": "1.0+cu128"}, "rejects local versions"),
        ({"version": "1.0.RC1"}, "starts with tiny-1.0rc1"),
        ({"tag": "py3-none-linux_x86_64"}, "rejects wheels tagged linux_x86_64"),
        ({"headers": "Requires-Dist: dep @ https://example.invalid/d.whl\n"}, "by URL"),
        ({"headers": "Classifier: Private :: Do Not Upload\n"}, "Private"),
        ({"headers": "Classifier: Environment :: CUDA\n"}, "classifier"),
        ({"headers": f"Summary: {'x' * 513}\n"}, "summary"),
        ({"headers": f"Project-URL: {'x' * 33}, https://example.invalid\n"}, "label"),
        ({"headers": "Project-URL: Source, git@example.org:tiny\n"}, "http and https"),
        ({"headers": "Home-page: UNKNOWN\n"}, "http and https"),
        ({"headers": "Author-email: A Name <name@localhost>\n"}, "email address"),
        ({"headers": "License-File: LICENSE\n"}, "introduced in metadata version 2.4"),
        ({"tag": "cp312-cp312-manylinux2014_aarch64.manylinux_2_17_aarch64"}, None),
        ({"headers": "Author-email: A <a@example.org>, B <b@example.org>\nX-Own: 1\n"}, None),
    ],
)
def test_metadata_and_file_name_rules(tmp_path, options, expected):
    violations = find_violations(write_fake_wheel(tmp_path, "tiny", **{"version": "1.0"} | options))
    assert [expected in reason for reason, _ in violations] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("member", "content", "compression", "expected"),
    [
        ("data", b"", zipfile.ZIP_LZMA, "compression method"),
        ("data", 65 << 20, zipfile.ZIP_DEFLATED, "compression ratio"),
        ("a/../b", b"", zipfile.ZIP_STORED, "unnormalized"),
        ("tiny-1.0.dist-info/entry_points.txt", b"[gui_scripts]\na/b = c:d", 0, "named 'a/b'"),
    ],
)
def test_wheel_archive_rules(tmp_path, member, content, compression, expected):
    with zipfile.ZipFile(path := write_fake_wheel(tmp_path, "tiny", "1.0"), "a") as archive:
        archive.writestr(member, bytes(content), compression, 1)
    assert [expected in reason for reason, _ in find_violations(path)] == [True]


def test_corrupted_wheel_member_is_a_violation(tmp_path):
    with zipfile.ZipFile(path := write_fake_wheel(tmp_path, "tiny", "1.0"), "a") as archive:
        archive.writestr("tiny-1.0.dist-info/entry_points.txt", b"\xff" * 8)
        archive.filelist[-1].compress_type = zipfile.ZIP_DEFLATED
    assert ["unreadable" in reason for reason, _ in find_violations(path)] == [True]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (["tiny-1.0/PKG-INFO", "tiny-1.0/LICENSE"], None),
        (["tiny-1.0/PKG-INFO"], "member tiny-1.0/LICENSE"),
        (["tiny-1.0/LICENSE"], "member tiny-1.0/PKG-INFO"),
        (["tiny-1.0/PKG-INFO", "LICENSE"], "one top-level directory"),
    ],
)
def test_sdist_rules(tmp_path, members, expected):
    content = b"Metadata-Version: 2.4\nName: Tiny\nVersion: 1.0\nLicense-File: LICENSE\n"
    with tarfile.open(path := tmp_path / "tiny-1.0.tar.gz", "w:gz") as archive:
        for name in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    violations = find_violations(path)
    assert [expected in reason for reason, _ in violations] == ([True] if expected else [])
