"""A release to PyPI from the pipelines' own steps, with real builds and a loopback server."""

import shutil
import sys

import pytest
from support.pipelines import CiSimulator, Event, write_installer_wheel
from support.projects import Project
from support.pypi_server import StoredProject, serve_pypi

from manybuild.cli.main import main
from manybuild.project.locate import get_project_cache_key

CONFIGURATION = """
matrix.flavor = ["plain", "fast", "small"]
package.outputs = ["wheel", "sdist"]
package.naming = "suffix"
package.default.flavor = "plain"
ci.shards = 1
ci.python = "{python}"
ci.install = "{wheel}"
ci.publish = "pypi"
"""
PREAMBLE = """
if sys.argv[1] == "publish":
    import os, pypi_server
    pypi_server.redirect_services(os.environ["LOOPBACK_PYPI"])
"""
EXPECTED_FILE_COUNTS = {"tiny": 2, "tiny-fast": 1, "tiny-small": 1}


@pytest.fixture
def project(tmp_path, toolchains):
    project = Project(tmp_path / "tiny").write_cmake_project(
        {"tiny.c": "int answer(void) { return 1; }\n"}, languages="C"
    )
    wheel = write_installer_wheel(tmp_path, PREAMBLE)
    project.write_config(CONFIGURATION.format(python=sys.executable, wheel=wheel))
    for system in ("github", "gitlab"):
        assert main(["ci", system, str(project.directory), "--write"]) == 0
    yield project.commit_all()
    shutil.rmtree(
        toolchains / "work" / get_project_cache_key(str(tmp_path / "workspace")), ignore_errors=True
    )


def test_release_is_uploaded_completely_or_not_at_all(project, tmp_path):
    machine = {"MANYBUILD_STORE": str(tmp_path / "store"), "PIP_NO_INDEX": "1"}
    runners = CiSimulator(tmp_path, project.directory, machines={"": machine})
    for system in ("github", "gitlab"):
        with serve_pypi() as server:
            runners.identity_provider, machine["LOOPBACK_PYPI"] = server, server.url
            server.projects = {"tiny": StoredProject(), "tiny-fast": StoredProject()}
            jobs = runners.run_pipeline(system, Event(tag="v1.0"))
            assert [name for name, job in jobs.items() if not job.succeeded] == ["publish"], jobs
            assert "PyPI has none named tiny-small" in jobs["publish"].log
            assert not server.uploads

            server.pending_project = "tiny-small"
            server.used_token_ids.clear()
            job = runners.retry_last_job()
            assert job.succeeded, job.log
            assert {
                name: len(p.files) for name, p in server.projects.items()
            } == EXPECTED_FILE_COUNTS
            assert server.uploads[-1] == "tiny-1.0.tar.gz"
            assert all(f.is_attested for p in server.projects.values() for f in p.files.values())
            assert (len(server.used_token_ids), server.tokens) == (1, {})
