import base64
import hashlib
import json
import shutil
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import pytest
from support.installers import install_from_index, serve_directory
from support.projects import run_manybuild
from support.releases import collect_file_statuses, snapshot_directory, write_fake_wheel
from support.s3_server import READER_KEY
from support.servers import find_free_ports, start_server

from manybuild.errors import UsageError
from manybuild.index import entries
from manybuild.index.storage import BucketStorage, DirectoryStorage
from manybuild.publish import targets
from manybuild.publish.static_site import StorageTarget

ALL_OUTPUTS_CONFIG = (
    'matrix.accel = ["cpu", "cuda-12.8"]\npackage.outputs = ["wheel", "conda", "archive"]'
)
SCAN_CACHE_FILENAME = ".manybuild-memo.json"
PASSWORD = "open/sesame@42"
CREDENTIALS_ENV = {"UV_PUBLISH_USERNAME": "me", "UV_PUBLISH_PASSWORD": PASSWORD}


def parse_versions(page):
    return json.loads(page)["versions"]


def test_directory_target_retains_earlier_releases(release_project, tmp_path):
    release_project.write_config(ALL_OUTPUTS_CONFIG).write_release("1.0")
    assert collect_file_statuses(
        release_project.publish_as_json("--to", release_project.site, "--dry-run")
    ) == {"would upload"}
    assert not release_project.site.exists()
    assert collect_file_statuses(release_project.publish_as_json("--to", release_project.site)) == {
        "uploaded"
    }
    release_project.write_release("1.1", fresh=True)
    (release_project.site / SCAN_CACHE_FILENAME).write_text("not needed")
    release_project.publish_as_json("--to", release_project.site.as_uri())

    previous_state = snapshot_directory(release_project.site)
    assert collect_file_statuses(release_project.publish_as_json("--to", release_project.site)) == {
        "already there"
    }
    assert run_manybuild("index", release_project.site).returncode == 0
    assert snapshot_directory(release_project.site) == previous_state
    channel = json.loads((release_project.site / "conda/linux-64/repodata.json").read_text())
    assert len(channel["packages.conda"]) == 4
    assert (release_project.site / "archives/index.html").read_text().count("<a ") == 4
    with serve_directory(release_project.site) as (url, _):
        target = install_from_index("uv", f"{url}/cu128/simple/", "tiny==1.0", tmp_path / "to")
    assert "'cp312-cu128'  # 1.0" in (target / "tiny.py").read_text()


def test_copied_index_is_target_and_drops_deleted_file(release_project):
    first_wheel, _ = release_project.write_release("1.0")
    release_project.run_index()
    shutil.copytree(release_project.dist, release_project.site)
    release_project.write_release("1.1", fresh=True)
    release_project.publish_as_json("--to", release_project.site)
    page = release_project.site / "cpu/simple/tiny/index.json"
    assert parse_versions(page.read_text()) == ["1.0+cpu", "1.1+cpu"]
    (release_project.site / first_wheel.name).unlink()
    assert (
        f"excludes {first_wheel.name}"
        in release_project.run_publish("--to", release_project.site).stderr
    )
    assert parse_versions(page.read_text()) == ["1.1+cpu"]


def test_site_works_without_scan_cache_and_ignores_nested_site(release_project):
    release_project.write_config(
        'matrix.accel = ["cpu"]\npackage.default = { accel = "cpu" }'
    ).write_release("1.0")
    for site in (release_project.site / "nightly", release_project.site):
        release_project.publish_as_json("--to", site)
        (site / SCAN_CACHE_FILENAME).unlink()
    assert not list(release_project.site.rglob(".*"))
    release_project.write_release("1.1", fresh=True)
    release_project.publish_as_json("--to", release_project.site)
    page = "simple/tiny/index.json"
    assert parse_versions((release_project.site / page).read_text()) == ["1.0", "1.1"]
    assert parse_versions((release_project.site / "nightly" / page).read_text()) == ["1.0"]

    release_project.write_config('matrix.kind = ["nightly"]').write_release("1.1", fresh=True)
    result = release_project.run_publish("--to", release_project.site)
    assert (result.returncode, "nightly/ contains the artifacts" in result.stderr) == (2, True)


def test_file_conflict_aborts_release(release_project):
    release_project.write_release(only=["*cu128"], salt="a")
    release_project.publish_as_json("--to", release_project.site, "--only", "*cu128")
    _, changed_wheel = release_project.write_release(salt="b")
    for _ in ("with the scan cache", "without"):
        previous_state = snapshot_directory(release_project.site)
        assert release_project.get_rejection_text("--to", release_project.site).startswith(
            f"file-conflict: {changed_wheel.name}"
        )
        assert snapshot_directory(release_project.site) == previous_state
        (release_project.site / SCAN_CACHE_FILENAME).unlink(missing_ok=True)


def test_pages_written_last_and_failed_upload_resumes(release_project):
    first_wheel, second_wheel = release_project.write_release()
    (blocking_directory := release_project.site / second_wheel.name).mkdir(parents=True)
    assert release_project.run_publish("--to", release_project.site).returncode == 1
    assert [path.name for path in snapshot_directory(release_project.site)] == [first_wheel.name]
    blocking_directory.rmdir()
    result = release_project.publish_as_json("--to", release_project.site)
    assert [entry["status"] for entry in result["files"]] == ["already there", "uploaded"]
    assert "data-core-metadata" in (release_project.site / "cpu/simple/tiny/index.html").read_text()


def test_build_settings_not_published(release_project):
    release_project.write_config(ALL_OUTPUTS_CONFIG + '\nbuild.pass-env = ["WHERE"]').write_release(
        environ={"WHERE": "inner"}
    )
    release_project.publish_as_json("--to", release_project.site)
    assert not [
        path for path in snapshot_directory(release_project.site) if b"inner" in path.read_bytes()
    ]


def test_foreign_conda_channel_not_modified(release_project):
    release_project.write_config(ALL_OUTPUTS_CONFIG).write_release()
    (page := release_project.site / "conda/linux-64/repodata.json").parent.mkdir(parents=True)
    page.write_text('{"packages.conda": {"theirs-1-0.conda": {}}}')
    result = release_project.run_publish("--to", release_project.site)
    assert (result.returncode, list(snapshot_directory(release_project.site))) == (2, [page])
    assert "not written by manybuild" in result.stderr


def test_concurrent_publishers_keep_all_files(release_project, tmp_path):
    def publish_version(version):
        release_project.write_release(version, output_directory=tmp_path / version)
        options = ["--project", release_project.project.directory, "--to", release_project.site]
        return run_manybuild("publish", tmp_path / version, *options).returncode

    with ThreadPoolExecutor() as executor:
        assert list(executor.map(publish_version, "1234")) == [0] * 4
    page = (release_project.site / "cpu/simple/tiny/index.json").read_text()
    assert parse_versions(page) == [f"{version}+cpu" for version in "1234"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no target was specified"),
        (["--to", "nosuch://bucket"], "cannot publish to nosuch://"),
        (
            ["--to", "http://me:open/sesame@127.0.0.1/"],
            "http://127.0.0.1/ is not a valid server URL",
        ),
        (["--check", "--max-size", "large"], "is not a size"),
    ],
)
def test_invalid_arguments_reported(release_project, arguments, message):
    release_project.write_release()
    result = release_project.run_publish(*arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert "sesame" not in result.stderr


@pytest.mark.parametrize(
    "address", ["s3:/bucket", "PyPI", "test-pypi", "localhost:8080", "me:pw@host", "pypi.invalid/x"]
)
def test_mistyped_address_not_treated_as_directory(tmp_path, monkeypatch, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="--to is neither a valid URL"):
        targets.create_target(address, None, tmp_path / "dist")
    assert isinstance(targets.create_target(f"./{address}", None, tmp_path / "dist"), StorageTarget)


def test_pypi_rejects_only_local_versions(release_project):
    release_project.write_config(
        ALL_OUTPUTS_CONFIG + '\npackage.default = { accel = "cpu" }'
    ).write_release()
    error_text = release_project.get_rejection_text("--check", "--to", "pypi")
    assert error_text.startswith("target-rejects: PyPI rejects local versions")
    assert error_text.count(".whl") == error_text.count("+cu128") == 1
    result = release_project.publish_as_json("--check", "--to", "pypi", "--only", "*-cpu")
    assert collect_file_statuses(result) == {"checked", "not for this target"}


def test_pypi_size_limit_and_override(tmp_path):
    name = write_fake_wheel(tmp_path, "tiny", "1.0").name

    def is_rejected(size, max_size=None):
        entry = entries.IndexEntry(file=name, sha256="", size=size, listing="simple/tiny")
        return bool(
            targets.find_target_rejections([entry], tmp_path, to_pypi=True, max_size=max_size)
        )

    assert (is_rejected(100 << 20), is_rejected((100 << 20) + 1)) == (False, True)
    assert not is_rejected(200 << 20, 200 << 20)


def test_publish_to_object_storage(release_project, s3, tmp_path):
    files = release_project.write_config(ALL_OUTPUTS_CONFIG).write_release("1.0")
    assert collect_file_statuses(release_project.publish_as_json("--to", s3.url, "--dry-run")) == {
        "would upload"
    }
    assert s3.list_files() == []
    release_project.publish_as_json("--to", s3.url)
    release_project.write_release("1.0", salt="other")
    assert release_project.get_rejection_text("--to", s3.url).count("file-conflict") == len(files)

    release_project.write_release("1.1", fresh=True)
    s3.fs.rm_file(f"{s3.path}/{SCAN_CACHE_FILENAME}")
    release_project.publish_as_json("--to", f"{s3.url}/")
    previous_state = s3.fs.find(s3.path, detail=True)
    assert collect_file_statuses(release_project.publish_as_json("--to", s3.url)) == {
        "already there"
    }
    assert s3.fs.find(s3.path, detail=True) == previous_state
    with urllib.request.urlopen(f"{s3.http_url}/cpu/simple/tiny/index.html") as page:
        assert page.headers.get_content_type() == "text/html"
        assert page.headers["Cache-Control"] == "max-age=60"
    target = install_from_index(
        "uv", f"{s3.http_url}/cpu/simple/tiny/index.html", "tiny<1.1", tmp_path / "to"
    )
    assert "'cp312-cpu'  # 1.0 \n" in (target / "tiny.py").read_text()


def test_choosing_a_bucket_needs_no_credentials(tmp_path, monkeypatch):
    def raise_error(*arguments, **options):
        raise ValueError("the driver found no credentials")

    monkeypatch.setattr("s3fs.S3FileSystem.__init__", raise_error)
    target = targets.create_target("s3://bucket/wheels", None, tmp_path)
    with pytest.raises(ValueError, match="no credentials"):
        target.plan_upload([])


def test_concurrently_created_file_not_overwritten(s3, tmp_path):
    (source := tmp_path / "ours").write_text("ours")
    for storage in (BucketStorage(s3.url), DirectoryStorage(tmp_path / "site")):
        storage.write_bytes("file", b"theirs")
        with pytest.raises(OSError, match=r"concurrently|pre-?condition"):
            storage.create_file("file", source)
        assert storage.read_bytes("file") == b"theirs"


def test_object_storage_auth_error_is_redacted(release_project, s3):
    release_project.write_release()
    for env, reason in [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-password"}, "signature"),
        ({"AWS_ACCESS_KEY_ID": READER_KEY}, "Access Denied"),
    ]:
        result = release_project.run_publish("--to", s3.url, env=env)
        assert reason in result.stderr
        assert result.returncode == 1
        assert result.stderr.startswith(f"error: cannot publish to {s3.url}\n"), result.stderr
        assert "-password" not in result.stdout + result.stderr
    result = release_project.run_publish("--to", s3.url.replace("://", "://me:wrong/password@"))
    assert (result.returncode, "AWS_SECRET_ACCESS_KEY" in result.stderr) == (2, True)
    assert "password" not in result.stderr
    assert s3.list_files() == []


@contextmanager
def start_pypiserver(directory, *options):
    """Run a pypiserver that allows overwrites and requires credentials for every request."""
    (packages := directory / "packages").mkdir()
    password_hash = base64.b64encode(hashlib.sha1(PASSWORD.encode()).digest()).decode()
    (directory / "users").write_text(f"me:{{SHA}}{password_hash}\n")
    (port,) = find_free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "pypiserver", "run", "--host=127.0.0.1", f"--port={port}"]
    command += ["--overwrite", "-a", "update,list,download", "-P", "users", *options, packages]

    def check_health():
        urllib.request.urlopen(f"{url}/health").close()

    with start_server(command, directory / "server.log", check_health):
        yield url, packages


def test_publish_to_pypi_compatible_server(release_project, toolchains, tmp_path):
    release_project.write_config(ALL_OUTPUTS_CONFIG + '\npackage.naming = "suffix"').write_release()
    with start_pypiserver(tmp_path, "--disable-fallback") as (url, packages):
        result = release_project.publish_as_json("--to", url, "--dry-run", env=CREDENTIALS_ENV)
        assert collect_file_statuses(result) == {"would upload", "not for this target"}
        assert "over 100 bytes" in release_project.get_rejection_text(
            "--to", url, "--max-size=100", env=CREDENTIALS_ENV
        )
        unauthorized_result = release_project.run_publish(
            "--to", url.replace("://", "://me:wrong-password@")
        )
        assert (unauthorized_result.returncode, "403" in unauthorized_result.stderr) == (1, True), (
            unauthorized_result.stderr
        )
        assert "wrong-password" not in unauthorized_result.stdout + unauthorized_result.stderr
        wrong_path_result = release_project.run_publish(
            "--to", f"{url}/elsewhere/", env=CREDENTIALS_ENV
        )
        assert (wrong_path_result.returncode, "--check-url" in wrong_path_result.stderr) == (
            2,
            True,
        )
        assert not snapshot_directory(packages)

        url_with_credentials = url.replace("://", f"://me:{quote(PASSWORD, safe='')}@")
        first_result = release_project.run_publish("--to", url_with_credentials, "--only", "*cpu")
        assert (first_result.returncode, "sesame" in first_result.stdout + first_result.stderr) == (
            0,
            False,
        )
        result = release_project.publish_as_json("--to", url, env=CREDENTIALS_ENV)
        assert collect_file_statuses(result) == {"already there", "uploaded", "not for this target"}
        previous_state = snapshot_directory(packages)
        release_project.write_release(salt="other")
        assert (
            release_project.get_rejection_text("--to", url, env=CREDENTIALS_ENV).count(
                "file-conflict"
            )
            == 2
        )
        assert snapshot_directory(packages) == previous_state
        target = install_from_index(
            "uv", f"{url_with_credentials}/simple/", "tiny-cu128", tmp_path / "to"
        )
    assert "'cp312-cu128'  # 1.0 \n" in (target / "tiny.py").read_text()


def test_server_without_hashes_and_with_fallback_redirect(release_project, toolchains, tmp_path):
    # The same files, on the fallback server.
    release_project.write_release(output_directory=release_project.site)
    assert run_manybuild("index", release_project.site).returncode == 0
    release_project.write_release()
    options = ["--hash-algo=off", "--authenticate=update"]
    with (
        serve_directory(release_project.site) as (fallback_url, requests),
        start_pypiserver(tmp_path, *options, f"--fallback-url={fallback_url}/cpu/simple/") as (
            url,
            packages,
        ),
    ):
        unauthorized_result = release_project.run_publish(
            "--to", url, env=CREDENTIALS_ENV | {"UV_PUBLISH_PASSWORD": "no-sesame"}
        )
        assert (unauthorized_result.returncode, "403" in unauthorized_result.stderr) == (1, True), (
            unauthorized_result.stderr
        )
        assert "sesame" not in unauthorized_result.stdout + unauthorized_result.stderr
        assert (
            "UV_PUBLISH_TOKEN" in unauthorized_result.stderr,
            "<html>" in unauthorized_result.stderr,
        ) == (True, False)
        assert not snapshot_directory(packages)
        assert collect_file_statuses(
            release_project.publish_as_json("--to", url, env=CREDENTIALS_ENV)
        ) == {"uploaded"}
        assert collect_file_statuses(
            release_project.publish_as_json("--to", url, env=CREDENTIALS_ENV)
        ) == {"already there"}
        release_project.write_release(salt="other")
        assert "file-conflict" in release_project.get_rejection_text(
            "--to", url, env=CREDENTIALS_ENV
        )
    assert requests == []
