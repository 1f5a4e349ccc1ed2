"""End to end: build two shards, publish them, and install the result."""

import subprocess

import pytest
from support.conda_tools import run_micromamba
from support.installers import install_from_index, serve_directory
from support.projects import run_manybuild

SETTINGS = """
matrix.answer = ["1", "2"]
build.env = { CFLAGS = "-DANSWER={answer}" }
package.outputs = ["wheel", "conda"]
package.debug-symbols = "split"
"""


@pytest.mark.slow
def test_pip_uv_and_micromamba_install_requested_variant(project_with_toolchains, s3, tmp_path):
    project_with_toolchains.write_setuptools_project(
        "int answer(void) { return ANSWER; }\n"
    ).write_config(SETTINGS).commit_all()
    output_directory = tmp_path / "dist"
    publish_args = [
        "publish",
        output_directory,
        "--project",
        project_with_toolchains.directory,
        "--to",
        s3.url,
    ]
    for shard, status in ((1, 1), (2, 0)):
        project_with_toolchains.run_build("--shard", f"{shard}/2", "-o", tmp_path / str(shard))
        assert (
            run_manybuild("index", output_directory, "--merge", tmp_path / str(shard)).returncode
            == 0
        )
        result = run_manybuild(*publish_args)
        assert result.returncode == status, result.stdout + result.stderr
    assert run_manybuild("verify", *output_directory.glob("*.whl*")).returncode == 0

    with serve_directory(tmp_path) as (url, _):
        prefix = tmp_path / "env"
        channels = ["--override-channels", "-c", f"{s3.http_url}/conda", "-c", "conda-forge"]
        run_micromamba(
            "create", "-p", prefix, *channels, "tiny=*=py312_1_*", root=tmp_path / "mamba"
        )

        def get_answer(directory):
            script = [prefix / "bin/python", "-c", "import tiny; print(tiny.answer())"]
            return int(subprocess.check_output(script, cwd=directory))

        assert get_answer(tmp_path) == 1
        for tool in ("pip", "uv"):
            assert (
                get_answer(
                    install_from_index(tool, f"{url}/dist/2/simple", "tiny", tmp_path / tool)
                )
                == 2
            )
            page = f"{s3.http_url}/2/simple/tiny/index.html"
            assert get_answer(install_from_index(tool, page, "tiny", tmp_path / f"{tool}-s3")) == 2
