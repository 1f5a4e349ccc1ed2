"""A shared cache on S3 with restricted or invalid credentials."""

import pytest
from s3fs import S3FileSystem
from support.s3_server import ACCESS_KEY, NO_LIST_KEY, SECRET_KEY, WRITE_ONLY_KEY

from manybuild.cache.remote_storage import RemoteStorage


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def open_storage(s3, monkeypatch, warnings):
    def create_remote(key, secret=SECRET_KEY):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        S3FileSystem.clear_instance_cache()
        return RemoteStorage(s3.url, "the cache", writable=True, warn=warnings.append)

    yield create_remote
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def entry_file(tmp_path):
    (path := tmp_path / "entry").write_bytes(b"object")
    return path


def test_a_miss_without_list_permission_keeps_the_cache_enabled(open_storage, warnings, entry_file):
    remote = open_storage(NO_LIST_KEY)
    assert remote.read_bytes("name") is None
    assert not remote.has_entry("name", 6)
    remote.upload_file(entry_file, "name")
    remote.wait_for_uploads()
    assert remote.read_bytes("name") == b"object"
    assert remote.download_file("name", entry_file.with_name("copy"), 6)

    reader = open_storage(NO_LIST_KEY)
    assert reader.read_bytes("other") is None
    reader.wait_for_uploads()
    assert warnings == []


@pytest.mark.parametrize(
    ("key", "secret", "expected"),
    [(ACCESS_KEY, "wrong", "signature"), ("unknown", SECRET_KEY, "access key")],
)
def test_invalid_credentials_are_reported_at_the_first_read(
    open_storage, warnings, key, secret, expected
):
    assert open_storage(key, secret).read_bytes("name") is None
    (warning,) = warnings
    assert "the cache cannot be read" in warning
    assert expected in warning.lower()


@pytest.mark.parametrize("should_upload", [True, False])
def test_missing_read_permission_is_reported_at_the_end(
    open_storage, warnings, entry_file, should_upload
):
    remote = open_storage(WRITE_ONLY_KEY)
    assert remote.read_bytes("name") is None
    if should_upload:
        remote.upload_file(entry_file, "name")
    remote.wait_for_uploads()
    (warning,) = warnings
    assert "Grant s3:GetObject" in warning
