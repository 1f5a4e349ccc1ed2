"""A shared cache and an artifact store, on real servers."""

import json
import shutil

import redis
from support.projects import Project


def create_second_host_env(toolchains, directory):
    """Return the environment of a host whose cache shares only downloads and solutions."""
    directory.mkdir()
    for name in ("downloads", "solutions"):
        (toolchains / name).mkdir(exist_ok=True)
        (directory / name).symlink_to(toolchains / name)
    return {"MANYBUILD_CACHE": str(directory)}


def test_warm_redis_cache_avoids_all_compiles(
    project_with_toolchains, toolchains, redis_url, tmp_path
):
    project = project_with_toolchains
    project.write_setuptools_project().write_config()
    first_variant = project.build_single_variant("--shared-cache", redis_url)
    assert first_variant["compiled"] == 2

    project_copy = Project(shutil.copytree(project.directory, tmp_path / "project-copy"))
    shutil.rmtree(project_copy.directory / "dist")
    env = create_second_host_env(toolchains, tmp_path / "other-cache") | {
        "MANYBUILD_SHARED_CACHE": redis_url
    }
    second_variant = project_copy.build_single_variant(env=env)
    assert (second_variant["compiled"], second_variant["reused"], second_variant.answer) == (
        0,
        2,
        42,
    )
    assert second_variant.wheel.read_bytes() == first_variant.wheel.read_bytes()

    with redis.Redis.from_url(redis_url) as client:
        keys = set(client.keys())
        project_copy.write_files({"core.c": "int answer(void) { return 1; }\n"})
        assert project_copy.build_single_variant("--read-only", env=env).answer == 1
        assert set(client.keys()) == keys
    shutil.rmtree(tmp_path / "other-cache")


def test_corrupted_or_mismatched_object_is_cache_miss(
    project_with_toolchains, toolchains, tmp_path
):
    project = project_with_toolchains
    project.write_setuptools_project().write_config().build_single_variant(
        "--shared-cache", tmp_path / "shared"
    )
    first_entry, second_entry = (tmp_path / "shared").glob("*/objects/*")
    for entry in (first_entry, second_entry):
        (toolchains / "objects" / entry.name[:2] / entry.name[2:]).unlink()
    second_entry.write_bytes(first_entry.read_bytes())
    first_entry.write_bytes(first_entry.read_bytes()[:-9])
    shutil.rmtree(project.directory / "dist")
    variant = project.build_single_variant("--shared-cache", tmp_path / "shared")
    assert (variant["compiled"], variant.answer) == (2, 42)


def test_build_continues_when_cache_and_store_fail(project_with_toolchains, redis_url, tmp_path):
    (tmp_path / "file").touch()
    options = ["--shared-cache", redis_url.replace("sesame", "hunter2")]
    options += ["--store", tmp_path / "file/store"]
    result = (
        project_with_toolchains.write_setuptools_project()
        .write_config()
        .run_command("build", "--json", *options)
    )
    assert json.loads(result.stdout)["variants"][0]["status"] == "built"
    assert result.stderr.count("warning: the shared cache cannot be read") == 1
    assert result.stderr.count("warning: the artifact store cannot be") == 1
    assert "hunter2" not in result.stderr


def test_unknown_url_scheme_is_rejected(project):
    result = (
        project.write_setuptools_project()
        .write_config()
        .run_command("build", "--store", "s4://bucket")
    )
    assert result.returncode == 2
    assert "the artifact store has an invalid URL" in result.stderr


def test_artifacts_fetched_from_s3_store(project_with_toolchains, toolchains, s3, tmp_path):
    project = project_with_toolchains
    limited_api_options = 'py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x030B0000")]'
    options = 'options={"bdist_wheel": {"py_limited_api": "cp311"}}'
    project.write_setuptools_project(extension=limited_api_options, setup=options).write_config(
        python=["3.11", "3.12"]
    )
    store_options = ["--store", f"s3://{s3.bucket}/store"]
    built_variants = project.run_build(*store_options, env=s3.env)

    env = create_second_host_env(toolchains, tmp_path / "other-cache") | s3.env
    fetched_variants = project.run_build(*store_options, "-o", tmp_path / "fetched", env=env)
    assert {variant["status"] for variant in fetched_variants.values()} == {"up-to-date"}
    assert (
        fetched_variants["cp312"].wheel.read_bytes() == built_variants["cp311"].wheel.read_bytes()
    )
    assert fetched_variants["cp312"].manifest == built_variants["cp311"].manifest
    assert not list((tmp_path / "other-cache").glob("toolchains/compiler-*"))


def test_store_ignores_stale_or_corrupted_artifacts(project_with_toolchains, tmp_path):
    project = project_with_toolchains

    def build_with_store(*extra_args):
        shutil.rmtree(project.directory / "dist", ignore_errors=True)
        return project.build_single_variant("--store", tmp_path / "store", *extra_args)

    project.write_setuptools_project().write_config()
    wheel_bytes = build_with_store().wheel.read_bytes()
    (stored_file,) = (tmp_path / "store").glob("*/files/*")
    stored_file.write_bytes(wheel_bytes[::-1])
    assert build_with_store()["status"] == "built"
    assert stored_file.read_bytes() == wheel_bytes
    assert build_with_store()["status"] == "up-to-date"

    project.write_files({"core.c": "int answer(void) { return 1; }\n"})
    assert build_with_store("--read-only").answer == 1
    assert list((tmp_path / "store").glob("*/files/*")) == [stored_file]
