"""A static web server, and pip and uv invocations that install from it."""

import functools
import os
import shlex
import subprocess
import sys
import threading
import venv
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pip
from uv import find_uv_bin

_JSON_CONTENT_TYPE = "application/vnd.pypi.simple.v1+json"


@contextmanager
def serve_directory(directory, *, negotiate=False):
    """Serve `directory`, and yield its URL and the list of requested paths.

    With `negotiate`, a request for a directory that accepts JSON gets its index.json.
    """
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if (
                negotiate
                and self.path.endswith("/")
                and _JSON_CONTENT_TYPE in self.headers.get("Accept", "")
            ):
                self.path += "index.json"
            requested_paths.append(self.path)
            return super().send_head()

        def guess_type(self, path):
            return _JSON_CONTENT_TYPE if path.endswith("index.json") else super().guess_type(path)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()


def install_from_index(tool, index, requirement, target_directory, python="3.12"):
    """Install `requirement` into `target_directory` from `index`, an index or a project page."""
    command = {
        "pip": [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"],
        "uv": [find_uv_bin(), "pip", "install", "--no-config", "--python", sys.executable],
    }[tool]
    options = ["--no-cache-dir", "--only-binary", ":all:", "--python-version", python]
    options += ["--no-index", "--find-links"] if index.endswith(".html") else ["--index-url"]
    result = subprocess.run(
        [*command, *options, index, "--target", target_directory, requirement],
        env=_create_clean_env(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return target_directory


def _create_clean_env():
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))}
    return env | {"PIP_CONFIG_FILE": os.devnull}


class UserEnvironment:
    """A virtual environment in which `pip` runs `tool`, with `default_index` instead of PyPI."""

    def __init__(self, directory, tool, default_index):
        venv.create(directory, symlinks=True)
        (self.site_packages,) = directory.glob("lib/*/site-packages")
        python = directory / "bin/python"
        # With the package on sys.path pip starts once, where --python would start it twice.
        (directory / "tools").mkdir()
        (directory / "tools/pip").symlink_to(Path(pip.__file__).parent)
        (self.site_packages / "tools.pth").write_text(f"{directory / 'tools'}\n")
        self._commands = {"pip": [python, "-m", "pip"], "uv": [find_uv_bin(), "pip"]}
        self._tool = tool
        self._env = _create_clean_env() | {
            "VIRTUAL_ENV": str(directory),
            "PIP_INDEX_URL": default_index,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_INDEX_URL": default_index,
            "UV_NO_CACHE": "1",
            "UV_NO_CONFIG": "1",
        }

    def run_script(self, script, cwd=None, tool=None):
        executable = shlex.join(map(str, self._commands[tool or self._tool]))
        result = subprocess.run(
            ["sh", "-c", f'pip() {{ {executable} "$@"; }}; {script}'],
            cwd=cwd,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"

    def list_distributions(self):
        return {path.stem for path in self.site_packages.glob("*.dist-info")}
