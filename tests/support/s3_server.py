"""SeaweedFS as a real S3 server on loopback.

The fixture `s3` is an empty bucket on it. It sets the environment variables that direct every S3
client, in this process and its children, to that server only.
"""

import json
import os
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.conda_tools import install_conda_packages
from support.servers import find_free_ports, start_server

ACCESS_KEY, SECRET_KEY = "tester", "s3-test-password"
READER_KEY = "reader"  # With the same secret. It may list and read, and not write.
NO_LIST_KEY = "no-list"  # Reads and writes, without s3:ListBucket.
WRITE_ONLY_KEY = "write-only"


class S3Server:
    def __init__(self, port):
        self.endpoint = f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def create_client(self):
        from s3fs import S3FileSystem  # Slow to import, and most tests do not need it.

        options = {"use_listings_cache": False, "skip_instance_cache": True}
        return S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=self.endpoint, **options
        )


class S3Bucket:
    """A new bucket, with a prefix to publish to."""

    def __init__(self, server):
        self.server, self.env, self.fs = server, server.env, server.create_client()
        self.bucket = f"test-{uuid.uuid4().hex}"
        self.fs.mkdir(self.bucket)
        self.path = f"{self.bucket}/wheels"
        self.url = f"s3://{self.path}"
        self.http_url = f"{server.endpoint}/{self.path}"  # Anyone may read files here.

    def list_files(self):
        return sorted(name.removeprefix(f"{self.path}/") for name in self.fs.find(self.path))


@contextmanager
def start_s3_server(directory):
    actions = {ACCESS_KEY: ["Admin", "Read", "List", "Write"], READER_KEY: ["Read", "List"]}
    actions |= {NO_LIST_KEY: ["Read", "Write"], WRITE_ONLY_KEY: ["Write"]}
    identities = [
        {
            "name": key,
            "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}],
            "actions": allowed_actions,
        }
        for key, allowed_actions in actions.items()
    ]
    identities.append({"name": "anonymous", "actions": ["Read"]})
    (directory / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{p}.port{g}" for p in ("s3", "master", "volume", "filer") for g in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = [
        install_conda_packages("seaweedfs") / "bin/weed",
        *("server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json"),
        *(f"-{name}={port}" for name, port in ports.items()),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=200"),
        *("-volume.minFreeSpace=0", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
    ]
    server = S3Server(ports["s3.port"])

    def check_ready():
        urllib.request.urlopen(f"{server.endpoint}/status", timeout=5).close()

    with start_server(command, directory / "weed.log", check_ready, env={"HOME": str(directory)}):
        yield server
    for port in ports.values():  # It has no option to put these elsewhere.
        for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket.unlink()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A function that returns the server. It starts it lazily, once a test has set the cache."""
    servers = []

    def get_server():
        if not servers:
            servers.append(stack.enter_context(start_s3_server(tmp_path_factory.mktemp("s3"))))
        return servers[0]

    with ExitStack() as stack:
        yield get_server


@pytest.fixture
def s3(s3_server, toolchains, monkeypatch):
    server = s3_server()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return S3Bucket(server)
