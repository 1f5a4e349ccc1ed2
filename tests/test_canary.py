"""Run every command through every route with credentials, and search all that was written."""

import base64
import gzip
import hashlib
import io
import re
import shutil
import subprocess
import tarfile
import time
import uuid
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
import zstandard
from support import container_images, doc_runner
from support.dask_cluster import LocalDaskCluster
from support.faults import start_faulty_server, write_library_project
from support.local_wheels import write_wheel
from support.projects import run_git, run_manybuild

from manybuild.cli.main import COMMANDS
from manybuild.project.locate import get_project_cache_key

# Quoting and escaping leave it unchanged, so the search does not depend on manybuild's redactor.
CANARY = "canary" + hashlib.sha256(b"manybuild").hexdigest()[:18]
PATTERNS = [
    CANARY.encode(),
    *(base64.b64encode(bytes(offset) + CANARY.encode())[4:28] for offset in range(3)),
]
INDEX_PASSWORD = f"index/{CANARY}"
ROUTES = ("local", "container", "cluster")

# The backend of an sdist. Its wheel records its variables, and which compiler it found.
BACKEND = """
import os, subprocess, zipfile

def build_wheel(directory, *_):
    name = "NAME"
    version = subprocess.check_output(["cc", "-dumpversion"], text=True).split(".")[0]
    with zipfile.ZipFile(f"{directory}/{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("helper.py", f"print('helper: gcc {version}', {dict(os.environ)!r})")
        metadata = f"Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n"
        wheel.writestr(f"{name}-1.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return f"{name}-1-py3-none-any.whl"
"""
BUILD_SCRIPT = r"""
    python -c 'import helper'
    env; export -p; echo "me:$DEPLOY_KEY" | base64 -w0; echo
    python -c '
    import json, os, shlex, urllib.parse as url
    key = os.environ["DEPLOY_KEY"]
    print(key.strip(), repr(key), json.dumps(key), shlex.quote(key), url.quote(key))
    open("key.c", "w").write(f"const char *key = {json.dumps(key)};")'
    $CC -c key.c; rm key.c key.o
    $CC -fPIC -c core.c "-DKEY=$DEPLOY_KEY"
    cat /dev/shm/manybuild-home/.netrc 2>/dev/null | cut -d ' ' -f 1,2 | sort -u
    . ./user.sh; test -e "$USER_NETRC" || echo "netrc: not mounted"
    test "$MANYBUILD_AXIS_OUTCOME" = passes || $CC -c core.c "-fno-such-option=$DEPLOY_KEY"
"""


def contains_canary(content):
    """Also search the members of archives, and compressed data."""
    if any(pattern in content for pattern in PATTERNS):
        return True
    if content.startswith(b"\x1f\x8b"):
        return contains_canary(gzip.decompress(content))
    if content.startswith(zstandard.FRAME_HEADER):
        return contains_canary(zstandard.ZstdDecompressor().decompressobj().decompress(content))
    if content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return any(contains_canary(archive.read(name)) for name in archive.namelist())
    if content[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            files = (archive.extractfile(member) for member in archive if member.isfile())
            return any(contains_canary(file.read()) for file in files)
    return False


def find_leaks(paths, since):
    """Return the files at or below `paths`, modified after `since`, that hold the canary."""
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return [
        str(file)
        for file in files
        if file.is_file(follow_symlinks=False)
        and file.stat().st_mtime >= since
        and contains_canary(file.read_bytes())
    ]


def write_sdist(directory, name):
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"backend.py": BACKEND.replace("NAME", name), "pyproject.toml": pyproject}
    directory.mkdir(parents=True)
    with tarfile.open(directory / f"{name}-1.tar.gz", "w:gz") as archive:
        for path, text in files.items():
            (member := tarfile.TarInfo(f"{name}-1/{path}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def write_wheel_with_metadata(directory, name):
    """Resolution needs only the metadata, so whoever installs the wheel has to download it."""
    directory.mkdir(parents=True)
    write_wheel(directory, name, {})
    (wheel,) = directory.iterdir()
    Path(f"{wheel}.metadata").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    link = f"{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    (directory / "index.html").write_text(f'<a href="{link}" data-core-metadata="true">wheel</a>')


@pytest.fixture
def tls_cluster(tmp_path, toolchains, monkeypatch):
    """A cluster with the certificate and the options of the manual's Kubernetes recipe."""
    blocks = [
        block.text for block in doc_runner.iterate_code_blocks(doc_runner.ROOT / "docs/cluster.md")
    ]
    certificate_script, manifests, client_config = (
        next(text for text in blocks if marker in text)
        for marker in ("openssl", "kind: Deployment", "tls.yaml")
    )
    (directory := tmp_path / "tls").mkdir()
    script = certificate_script.partition("kubectl")[0]
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)
    role_options = {}
    for manifest in yaml.safe_load_all(manifests.replace("/tls/", f"{directory}/")):
        if manifest["kind"] == "Deployment":
            (container,) = manifest["spec"]["template"]["spec"]["containers"]
            arguments = [*container["command"], *container["args"]]
            role_options[container["name"]] = [arg for arg in arguments if arg.startswith("--")]
            for variable in container["env"]:
                monkeypatch.setenv(variable["name"], variable["value"])
    (directory / "tls.yaml").write_text(client_config.replace("/path/", f"{directory}/"))
    with LocalDaskCluster(tmp_path / "cluster", role_options) as cluster:
        cluster.client_env = {"DASK_CONFIG": str(directory / "tls.yaml")}
        yield cluster


def test_the_search_finds_the_canary_in_nested_archives(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        content = base64.b64encode(f"a{CANARY}".encode()) * 99
        archive.writestr("entry", zstandard.compress(gzip.compress(content)))
    assert find_leaks([tmp_path], since=0) == [str(tmp_path / "a.zip")]


@pytest.fixture
def server(tmp_path):
    authorization = "Basic " + base64.b64encode(f"me:{INDEX_PASSWORD}".encode()).decode()
    with start_faulty_server(tmp_path / "served", authorization) as server:
        yield server


def test_no_command_writes_a_credential(
    project_with_toolchains, tls_cluster, server, toolchains, tmp_path, monkeypatch
):
    container_images.use_podman(monkeypatch)
    helper, private = (f"{name}{uuid.uuid4().hex}" for name in ("helper", "private"))
    write_sdist(tmp_path / "served/sdists" / helper, helper)
    write_wheel_with_metadata(tmp_path / "served/wheels" / private, private)
    write_wheel(tmp_path / "served", "linked", {})
    linked_url = f"http://localhost:{server.server_port}/linked-1-py3-none-any.whl"
    (netrc := tmp_path / "netrc").write_text(
        f"machine 127.0.0.1 login me password {INDEX_PASSWORD}\n"
        f"machine localhost login me password {INDEX_PASSWORD}\n"
        f"machine upload.example.invalid login me password {CANARY}\n"
    )
    settings = f"""
        matrix = {{ route = {list(ROUTES)}, outcome = ["passes", "fails"] }}
        build.secrets = ["DEPLOY_KEY"]
        build.pass-env = ["PASSED"]
        build.requires = ["{helper}"]
        ci.install = "manybuild"
        [[rule]]
        when.route = "container"
        toolchain = {{ image = "{container_images.get_or_create_image()}", compiler = "gcc-13" }}
        build.requires = ["{helper}", "{private}", "linked @ {linked_url}"]
    """
    write_library_project(project_with_toolchains, "unset PASSED; . ./leak.sh", settings)
    project_with_toolchains.write_files({"leak.sh": BUILD_SCRIPT, "user.sh": f"USER_NETRC={netrc}"})
    project = project_with_toolchains.write_files({".gitignore": "dist\n"}).commit_all().directory
    run_git(project, "remote", "add", "origin", f"https://me:{CANARY}@example.invalid/tiny.git")
    (output_root := tmp_path / "written").mkdir()
    (output_root / "tmp").mkdir()
    start_time = time.time()
    project_id = get_project_cache_key(str(project))

    def check_files():
        paths = [project, output_root, tls_cluster.directory]
        for cache in (toolchains, toolchains / "workers/one"):
            # The cache is shared with other tests, so take only the entries of this one.
            environments = cache.glob(f"toolchains/venv-*/lib/python*/site-packages/{helper}*")
            paths += [path.parents[3] for path in environments]
            for pattern in (f"work/{project_id}*", "solutions", "toolchains/requirement-tools-*"):
                paths += cache.glob(pattern)
        for name in (helper, private):
            paths += toolchains.glob(f"downloads/uv/*/index/*/{name}*")
        assert find_leaks(paths, start_time) == []

    def run_command(*arguments, status=0):
        result = run_manybuild(*arguments, env=env, cwd=project)
        assert result.returncode == status, result.stdout + result.stderr
        # `explain` shows the values of build.pass-env, as it does every other setting.
        output = re.sub(r"\$PASSED +your environment.*", "", result.stdout + result.stderr)
        assert not contains_canary(output.encode()), output
        executed_commands.add(arguments[0])

    executed_commands = set()
    sdist_index = f"http://me:{quote(INDEX_PASSWORD, safe='')}@{server.address}/sdists"
    download_env = {
        "UV_INDEX": f"{sdist_index} http://{server.address}/wheels",
        "NETRC": str(netrc),
        "MANYBUILD_OBJECT_CACHE": str(output_root / "objects"),
    }
    unused_names = ("UV_INDEX_OTHER_PASSWORD", "UV_PUBLISH_TOKEN", "AWS_SECRET_ACCESS_KEY")
    env = {
        **download_env,
        **tls_cluster.client_env,
        **dict.fromkeys([*unused_names, "PASSED"], f"other-{CANARY}"),
        "DEPLOY_KEY": f" it's \"a/b+$c\N{LATIN SMALL LETTER E WITH ACUTE} {CANARY}",
        "MANYBUILD_SHARED_CACHE": str(output_root / "shared"),
        "MANYBUILD_STORE": str(output_root / "store"),
        "TMPDIR": str(output_root / "tmp"),
    }
    tls_cluster.add_workers("one", env=download_env)
    assert tls_cluster.address.startswith("tls://")
    run_command("build", "--profile", "--only", "local-*", "--only", "container-*", status=1)
    run_command("build", "--only", "cluster-*", "--cluster", tls_cluster.address, status=1)
    check_files()  # Before other commands replace the directories of the failed builds.
    logs = {route: (project / f"dist/logs/{route}-fails.log").read_text() for route in ROUTES}
    for route, log in logs.items():
        assert f"\nhelper: gcc {13 if route == 'container' else 14} " in log
        assert "DEPLOY_KEY=***" in log
        assert "-fno-such-option=***" in log
    assert "building on worker one" in logs["cluster"]
    assert "\nmachine 127.0.0.1\nmachine localhost\nnetrc: not mounted\n" in logs["container"]
    assert "upload.example.invalid" not in logs["container"]

    archives = sorted(project.glob("dist/*.tar.gz"))
    assert len(archives) == len(ROUTES)
    run_command("publish", "dist", "--to", output_root / "site", "--only", "*-passes")
    run_command("doctor", "--bundle", output_root / "report.zip")
    for route in ("local", "container"):
        run_command("shell", "--only", f"{route}-fails", "-c", 'test -n "$DEPLOY_KEY"')
    run_command("lock", "--only", "local-passes", "--only", "container-passes")
    run_command("init", "--config", output_root / "init.toml", doc_runner.ROOT / "examples/saxpy")
    run_command("plan", "--json")
    run_command("explain", "--all")
    run_command("test", status=2)  # No variant has a GPU test.
    run_command("inspect", archives[0])
    run_command("verify", *archives)
    run_command("diagnose", "dist/logs/local-fails.log")
    run_command("diff", "local-passes", "container-passes")
    run_command("image", "builder", "--only", "local-passes")
    run_command("container", "install", "{}", status=2)
    run_command("ci", "github", "--write")
    run_command("report", "dist", "--html", output_root / "report.html")
    run_command("index", "dist")
    run_command("schema", "--link", "manybuild.toml")
    run_command("completion", "bash")
    check_files()
    run_command("clean")
    for directory in toolchains.glob(f"workers/one/work/{project_id}*"):
        shutil.rmtree(directory)
    env["MANYBUILD_CACHE"] = str(output_root / "cache")  # Measuring the shared one takes seconds.
    run_command("cache", "--prune", "1GB")
    check_files()
    assert executed_commands == set(COMMANDS)
