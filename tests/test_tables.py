"""The configurations in examples/tables give each variant the settings of its scenario."""

import json
import shutil

import pytest
from support import planning
from support.doc_runner import ROOT
from support.projects import run_manybuild

from manybuild.package import naming

TABLES = ROOT / "examples/tables"


def get_variant_settings(name, *arguments, directory=TABLES):
    """Return the settings of each variant of the table `name`, which `plan` must list too."""
    arguments = (directory, "--config", TABLES / f"{name}.toml", "--json", *arguments)
    results = [run_manybuild(command, *arguments) for command in ("plan", "explain")]
    assert not any(result.returncode for result in results), results
    planned_variants, variants = (json.loads(result.stdout)["variants"] for result in results)
    assert [variant["id"] for variant in planned_variants] == [
        variant["id"] for variant in variants
    ]
    return {
        variant["id"]: {key: setting["value"] for key, setting in variant["settings"].items()}
        for variant in variants
    }


def find_ids_with_setting(variants, key, value):
    return {variant_id for variant_id, settings in variants.items() if settings.get(key) == value}


def test_mxnet():
    variants = get_variant_settings("mxnet")
    cuda_ids = {"cp312-cu101", "cp312-cu102", "cp312-cu110"}
    assert variants.keys() == {"cp312-cpu", "cp312-native", *cuda_ids}
    assert find_ids_with_setting(variants, "build.defines.USE_MKLDNN", False) == {"cp312-native"}
    assert find_ids_with_setting(variants, "build.defines.USE_CUDA", True) == cuda_ids
    assert find_ids_with_setting(variants, "toolchain.source", "system") == cuda_ids
    assert variants["cp312-cu102"]["build.gpu-archs"] == ["5.0", "6.0", "7.0", "7.5"]
    assert "needs CUDA 11.0" in variants["cp312-cu110"]["package.description"]

    text = (TABLES / "mxnet.toml").read_text().replace('"cuda-11.0"]', '"cuda-11.0", "cuda-11.2"]')
    recipes = planning.plan_recipes(text, directory=TABLES).values()
    names = [naming.apply_label("mxnet", "1.8.0", recipe) for recipe in recipes]
    suffixes = ["", "-cu101", "-cu102", "-cu110", "-cu112", "-native"]
    assert names == [(f"mxnet{suffix}", "1.8.0") for suffix in suffixes]


@pytest.fixture(scope="module")
def pytorch_jobs():
    return get_variant_settings("pytorch")


ROCM_IDS = {"cp312-rocm6.3", "cp313-rocm6.3"}
LIBTORCH_IDS = {
    f"{accel}-{abi}-libtorch" for accel in ("cpu", "cu128") for abi in ("cxx11", "precxx11")
}
ANDROID_IDS = {f"android-{abi}" for abi in ("armeabi-v7a", "arm64-v8a", "x86", "x86_64")}
SANITIZER_IDS = {"cp312-clang-19-address", "cp312-clang-19-thread"}


def test_pytorch_settings_apply_to_expected_jobs(pytorch_jobs):
    clang_ids = {"cp312-cpu-clang-19", "cp312-cu128-clang-19", *SANITIZER_IDS}
    expected = {
        ("build.before", "python tools/amd_build/build_amd.py"): ROCM_IDS,
        ("toolchain.compiler", "clang-19"): clang_ids,
        ("build.sanitizer", "address"): {"cp312-clang-19-address"},
        ("build.sanitizer", "thread"): {"cp312-clang-19-thread"},
        ("build.env.ATEN_THREADING", "TBB"): {"cp312-tbb"},
        ("build.env.ATEN_THREADING", "NATIVE"): {"cp312-native"},
        ("build.env.USE_PRECOMPILED_HEADERS", 1): {"cp312-pch"},
        ("build.env.USE_VULKAN", 1): {"cp312-vulkan"},
        ("build.env.USE_CUDA", 1): {
            variant_id for variant_id in pytorch_jobs if "cu1" in variant_id
        },
        ("build.defines.BUILD_JNI", True): LIBTORCH_IDS,
        ("build.defines.ANDROID_ABI", "arm64-v8a"): {"android-arm64-v8a"},
        ("build.backend", "cmake"): LIBTORCH_IDS | ANDROID_IDS,
        ("build.backend", "bazel"): {"cp312-bazel"},
        ("build.jobs", 8): {"cp312-bazel"},
        ("build.memory", "24 GB"): {"cp312-bazel"},
        ("build.warnings-as-errors", False): ROCM_IDS | {"cp312-bazel"},
    }
    assert len(pytorch_jobs) == 25
    assert {pair: find_ids_with_setting(pytorch_jobs, *pair) for pair in expected} == expected


def test_pytorch_job_gpu_archs_and_tests(pytorch_jobs):
    assert {
        variant_id for variant_id, job in pytorch_jobs.items() if job["toolchain.cmake-file"]
    } == ANDROID_IDS
    assert pytorch_jobs["cp313-cu130"]["build.gpu-archs"][0] == "7.5"
    assert pytorch_jobs["cp313-rocm6.3"]["build.gpu-archs"] == ["gfx90a", "gfx942", "gfx1100"]
    assert len(pytorch_jobs["cu128-precxx11-libtorch"]["test.consumers"]) == 3
    assert {
        variant_id
        for variant_id, job in pytorch_jobs.items()
        if "git status" not in job["test.command"]
    } == ROCM_IDS


def test_tensorflow_server_settings(tmp_path):
    shutil.copytree(TABLES, tmp_path, dirs_exist_ok=True)
    (tmp_path / ".bazelversion").write_text("6.5.0\n")
    set_options = [
        "--set",
        "build.remote-cache-mode=read-write",
        "--set",
        'build.gpu-archs=["all"]',
    ]
    variants = get_variant_settings("tensorflow", *set_options, directory=tmp_path)
    assert len(variants) == 4
    settings = variants["cp310-cu128-v1-server"]
    assert settings["toolchain.bazel"] == "6.5.0"
    assert settings["toolchain.packages"] == ["libcublas", "cudnn >=9", "tensorrt", "nccl"]
    assert settings["build.args"] == ["--config=cuda", "--config=v1"]
    assert settings["build.cpu"] == "sandybridge"
    assert settings["build.env.TF_CUDA_VERSION"] == "12.8"
    assert settings["build.remote-cache-mode"] == "read-write"
    assert {"5.0", "8.9", "12.0+PTX"} <= set(settings["build.gpu-archs"])


def test_tensorflow_on_aarch64_gpu_host():
    text = (
        (TABLES / "tensorflow.toml")
        .read_text()
        .replace('["7.5", "8.0", "9.0", "12.0+PTX"]', '["local"]')
    )
    recipes = planning.plan_recipes(
        text, host_arch="aarch64", gpus=["9.0"], build_systems=("bazel",)
    )
    server, jetson = (recipes[f"cp312-cu128-v2-{machine}"] for machine in ("server", "jetson"))
    assert (server.gpu_archs, server.build.cpu, server.label) == (("9.0",), "armv8-a", "cu128")
    assert (jetson.gpu_archs, jetson.label) == (("8.7",), "cu128.jetson")
    assert jetson.build.args[-1] == "--config=nonccl"
    assert "nccl" not in jetson.toolchain.packages
    assert jetson.build.remote_cache_mode == "read-only"
