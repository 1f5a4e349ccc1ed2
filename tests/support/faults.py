"""Helpers for fault tests: interruptible builds, and servers that fail on demand."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from manybuild.util.files import hash_file


def wait_until(condition):
    """Poll until `condition` returns a true value. The timeout only ends a test that has failed."""
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def is_process_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except FileNotFoundError, ProcessLookupError:
        return False


def wait_for_pids(path, pid_count):
    """Wait until a build has written `pid_count` process ids to `path`, and return them."""
    wait_until(lambda: path.exists() and path.read_text().count("\n") >= pid_count)
    return [int(line) for line in path.read_text().split()]


@contextmanager
def start_manybuild(*arguments, env=None):
    """Run manybuild in the background, in a new process group, as a shell would."""
    command = [sys.executable, "-m", "manybuild", *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | (env or {})
    with subprocess.Popen(command, env=environment, text=True, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


class _FaultyFileHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        server = self.server
        if server.authorization and self.headers["Authorization"] != server.authorization:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Length", "0")
            return self.end_headers()
        server.requested_paths.append(self.path)
        return super().send_head()

    def copyfile(self, source, target):
        server, content = self.server, source.read()
        if server.fault and self.path.endswith(server.path_suffix):
            target.write(content[: len(content) // 2])
            if server.fault == "stall":
                server.stall_event.set()
                server.close_event.wait()
        else:
            target.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def start_faulty_server(directory, authorization=None):
    """Serve `directory`, and yield the server.

    If its `fault` is "truncate" or "stall", it sends only half of each file whose path ends with
    its `path_suffix`.
    """
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(_FaultyFileHandler, directory=directory)
    ) as server:
        server.authorization, server.requested_paths = authorization, []
        server.fault, server.path_suffix = "", ""
        server.stall_event, server.close_event = threading.Event(), threading.Event()
        server.address = f"127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # A client that was killed.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.close_event.set()
            server.shutdown()


def write_library_project(project, command="", extra_config=""):
    """Write a C library whose build runs `command` after compiling. Return the $MARKS directory."""
    (marker_directory := project.directory.with_name("marks")).mkdir(exist_ok=True)
    files = {
        "core.c": "int answer(void) { return 42; }\n",
        # In a setting, the path would make the files in it inputs of the build.
        "marks.sh": f'export MARKS="{marker_directory}"',
        "build.sh": f"""
            $CC -fPIC -c core.c
            {command}
            mkdir "$MANYBUILD_PREFIX/lib"
            $CC -shared core.o -o "$MANYBUILD_PREFIX/lib/libtiny.so"
        """,
        "manybuild.toml": f"""
            package.name = "tiny"
            package.version = "1"
            build.backend = "script"
            build.command = ". ./marks.sh; . ./build.sh"
            {extra_config}
        """,
    }
    project.write_files(files)
    (project.directory / "pyproject.toml").unlink(missing_ok=True)
    return marker_directory


# For `write_library_project`: record the pid, and block until the test creates $MARKS/go.
PAUSE_COMMAND = 'echo $$ >> "$MARKS/pids"; until [ -e "$MARKS/go" ]; do sleep 0.02; done'


def assert_output_intact(directory):
    """Assert that the artifacts in `directory` match their manifests, and are readable."""
    for path in directory.glob("*.manifest.json"):
        recorded_artifact = json.loads(path.read_text())["artifact"]
        assert hash_file(directory / recorded_artifact["file"]) == recorded_artifact["sha256"]
    for path in directory.glob("*.tar.gz"):
        assert gzip.decompress(path.read_bytes())


# For tests with an empty cache, since it installs less.
SYSTEM_TOOLCHAIN_SETTING = 'toolchain.source = "system"'


def seed_cache(cache, shared_cache, variant):
    """Hard-link the downloads of the built `variant` into `cache`. Do not modify them."""
    (manifest,) = Path(variant["artifacts"][0]).parent.glob("*.manifest.json")
    parts = json.loads(manifest.read_text())["toolchain"]
    urls = [url.partition("#")[0] for part in parts.values() for url in part if "://" in url]
    (cache / "locks").mkdir(parents=True)
    shutil.copytree(
        shared_cache / "solutions", cache / "solutions", ignore=shutil.ignore_patterns(".*")
    )
    for solution in cache.glob("solutions/*.json"):
        (cache / "locks" / solution.stem).touch()  # It identifies the solution as manybuild's.
    (packages := cache / "downloads/conda").mkdir(parents=True)
    (packages / ".cache.lock").touch()  # rattler creates it, and it identifies an unmarked cache.
    for name in {re.sub(r".*/|\.conda$|\.tar\.bz2$", "", url) for url in urls}:
        package = shared_cache / "downloads/conda" / name
        subprocess.run(["cp", "-al", package, packages], check=True)
        shutil.copy(f"{package}.lock", packages)
    return urls
