"""The sdist: one for the matrix, reproducible, and able to build a wheel."""

import json
import tarfile

import pytest
from support.projects import MODULE_SOURCE, SCIKIT_BUILD_PYPROJECT, run_manybuild

PYPROJECT = """
    [build-system]
    requires = ["setuptools"]
    build-backend = "setuptools.build_meta"
    [project]
    name = "tiny"
    version = "1.0"
    requires-python = ">=3.10"
    optional-dependencies = { a = ["tiny-other"], all = ["Tiny[a]"] }
"""
OUTPUTS = 'package.outputs = ["sdist", "wheel"]\n'


def test_one_variant_of_all_shards_builds_the_sdist(project):
    project.write_setuptools_project().write_config(
        f'{OUTPUTS}matrix.accel = ["cuda-12.9", "cpu"]', python=("3.13", "3.12")
    )
    shards = [project.run_plan("--shard", shard)["variants"] for shard in ("1/2", "2/2")]
    assert [variant["axes"] for shard in shards for variant in shard if variant["sdist"]] == [
        {"python": "3.12", "accel": "cpu"}
    ]
    result = project.run_command(
        "plan", "--set", "build.command=make", "--set", "build.backend=script"
    )
    assert "an sdist requires the pep517 backend" in result.stderr


@pytest.mark.parametrize(
    "settings",
    [
        'package.default.accel = "cuda-12.9"',
        'package.naming = "suffix"\n[[rule]]\nwhen.accel = "cuda-12.9"\nci.publish = "pypi"',
    ],
    ids=["default", "published"],
)
def test_sdist_belongs_to_a_variant_for_pypi(project, settings):
    project.write_setuptools_project()
    project.write_config(f'{OUTPUTS}matrix.accel = ["cpu", "cuda-12.9"]\n{settings}')
    variants = project.run_plan()["variants"]
    assert [variant["axes"]["accel"] for variant in variants if variant["sdist"]] == ["cuda-12.9"]


def test_meson_sdist_has_the_sources_of_the_wheel(project_with_toolchains):
    files = {
        "pyproject.toml": """
            build-system = { requires = ["meson-python"], build-backend = "mesonpy" }
            project = { name = "tiny", version = "1.0" }
        """,
        "meson.build": """
            project('tiny', 'c')
            python = import('python').find_installation(pure: false)
            python.extension_module('tiny', 'module.c', 'core.c', install: true)
        """,
        "module.c": MODULE_SOURCE,
        "core.c": "int answer(void) { return 1; }\n",
        **dict.fromkeys(["edited.txt", "deleted.txt"], "committed"),
    }
    project = project_with_toolchains.write_files(files)
    project.write_config(f'{OUTPUTS}build.before = "sed -i s/1/2/ core.c && rm deleted.txt"')
    project.commit_all()
    variant = project.write_files({"edited.txt": "edited"}).build_single_variant()
    with tarfile.open(variant.get_artifact(".tar.gz")) as archive:
        assert b"return 2;" in archive.extractfile("tiny-1.0/core.c").read()
        assert archive.extractfile("tiny-1.0/edited.txt").read() == b"edited"
        assert "tiny-1.0/deleted.txt" not in archive.getnames()


def test_sdist_is_built_once_and_released(project_with_toolchains):
    project = project_with_toolchains
    settings = 'matrix.kind = ["a", "b"]\npackage.naming = "suffix"\npackage.version = "2.0"'
    project.write_setuptools_project().write_files(
        {"pyproject.toml": PYPROJECT, ".gitignore": "dist\n"}
    )
    project.write_config(OUTPUTS + settings).commit_all()
    first, second = project.run_build().values()
    sdist, dist = first.get_artifact(".tar.gz"), project.directory / "dist"
    assert (sdist.name, len(second["artifacts"])) == ("tiny-2.0.tar.gz", 1)
    assert first["compiled"] + second["compiled"] == 2  # The check compiled nothing.
    with tarfile.open(sdist) as archive:
        assert len({(member.mtime, member.uid, member.uname) for member in archive}) == 1
        assert b"\nVersion: 2.0\n" in archive.extractfile("tiny-2.0/PKG-INFO").read()
    metadata = second.read_wheel_members()["tiny_b-2.0.dist-info/METADATA"].decode()
    assert 'Requires-Dist: tiny-b[a]; extra == "all"' in metadata
    assert 'Requires-Dist: tiny-other; extra == "a"' in metadata
    assert {variant["status"] for variant in project.run_build().values()} == {"up-to-date"}

    for arguments in (
        ["verify", sdist],
        ["diff", sdist, sdist],
        ["report", dist],
        ["publish", dist, "--project", project.directory, "--check"],
        ["index", dist.parent.parent / "merged", "--merge", dist],
    ):
        result = run_manybuild(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
    page = json.loads((dist.parent.parent / "merged/simple/tiny/index.json").read_text())
    assert (page["versions"], page["files"][0]["requires-python"]) == (["2.0"], ">=3.10")

    content = sdist.read_bytes()
    sdist.unlink()
    assert (
        project.build_single_variant("--only", first["id"]).get_artifact(".tar.gz").read_bytes()
        == content
    )


@pytest.mark.parametrize(
    ("manifest", "cause", "expected"),
    [
        ("exclude answer.h", "sdist-incomplete", "it is missing answer.h"),
        ("include answer.h\nexclude core.c", "sdist-incomplete", "the symbol answer in"),
        ("include answer.h token.txt", "secret-in-artifact", "token.txt"),
    ],
    ids=["header", "globbed-source", "secret"],
)
def test_invalid_sdist_fails_its_variant(project_with_toolchains, manifest, cause, expected):
    project = project_with_toolchains
    project.write_setuptools_project('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
    setup_script = (project.directory / "setup.py").read_text()
    setup_script = setup_script.replace(
        '["module.c", "core.c"]', 'sorted(__import__("glob").glob("*.c"))'
    )
    project.write_files(
        {"setup.py": setup_script, "answer.h": "#define ANSWER 1\n", "MANIFEST.in": manifest}
    )
    project.write_config(
        f'{OUTPUTS}build.secrets = ["TOKEN"]\nbuild.before = "echo $TOKEN > token.txt"'
    )
    (finding,) = project.build_single_variant(env={"TOKEN": "canary-0123456789"}, status=1)[
        "findings"
    ]
    assert finding["cause"] == cause
    assert expected in finding["evidence"]
    assert not list(project.directory.glob("dist/*.*"))


def test_nightly_sdist_of_a_cmake_project_whose_wheel_covers_two_pythons(project_with_toolchains):
    project = project_with_toolchains
    project.write_cmake_project({"core.c": "int answer(void) { return 42; }\n"}, languages="C")
    cmake_lists = (project.directory / "CMakeLists.txt").read_text()
    cmake_lists = cmake_lists.replace("WITH_SOABI", "WITH_SOABI USE_SABI 3.12").replace(
        ".Module", ".SABIModule"
    )
    pyproject = f'{SCIKIT_BUILD_PYPROJECT}[tool.scikit-build]\nwheel.py-api = "cp312"\n'
    project.write_files({"CMakeLists.txt": cmake_lists, "pyproject.toml": pyproject})
    project.write_config(OUTPUTS, python=("3.12", "3.13"))
    first, second = project.run_build("--nightly", env={"SOURCE_DATE_EPOCH": "4000000000"}).values()
    assert (second["served_by"], first["reused"] >= 2) == (first["id"], True)
    assert second.get_artifact(".tar.gz").name == "tiny-1.0.dev20961002.tar.gz"
    result = run_manybuild(
        "publish", project.directory / "dist", "--project", project.directory, "--check"
    )
    assert result.returncode == 0, result.stdout + result.stderr
