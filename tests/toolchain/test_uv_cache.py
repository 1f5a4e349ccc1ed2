"""A canary for the one internal directory of uv's cache that manybuild modifies."""

import platform
import sys
from pathlib import Path

from support.local_wheels import write_wheel

from manybuild.toolchain import uv
from manybuild.toolchain.requests import PythonRequest

CONTENT = "# A comment that makes the file large enough to deduplicate.\n" * 40_000


def test_corrupted_file_is_evicted_from_the_content_store(tmp_path):
    requirement = write_wheel(tmp_path, "helper", {"helper.py": CONTENT})
    request = PythonRequest(python="3.15", arch=platform.machine(), requires=(requirement,))
    downloads_directory = tmp_path / "downloads"

    def install_helper(name):
        python, pins = Path(sys.executable), {requirement: []}
        uv.create_venv(tmp_path / name, python, request, pins, downloads_directory)
        return next((tmp_path / name).glob("lib/*/site-packages/helper.py"))

    installed_file = install_helper("first")
    content_store = downloads_directory / "uv" / uv.CONTENT_STORE_DIRECTORY
    assert any(path.samefile(installed_file) for path in content_store.glob("*/*"))
    installed_file.write_text(CONTENT.upper())
    assert uv.find_modified_files(tmp_path / "first") == [installed_file]
    uv.evict_corrupted_packages(downloads_directory, [installed_file])
    assert install_helper("second").read_text() == CONTENT
