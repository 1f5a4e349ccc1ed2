import json
import platform

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planning import plan_config
from support.projects import SCIKIT_BUILD_PYPROJECT

from manybuild.cli.main import main
from manybuild.plan import shards

MATRIX = """
matrix.python = ["3.12", "3.13"]
matrix.accel = ["cpu", "cuda-12.8", "cuda-13.0"]
matrix.blas = ["mkl", "none"]
build.gpu-archs = ["8.0"]
"""
VARIANTS = plan_config(MATRIX).variants
VARIANT_IDS = [variant.recipe.id for variant in VARIANTS]


def list_groups_per_shard(shard_count, times=None, variants=VARIANTS):
    shard_list = shards.split_into_shards(variants, shard_count, times or {})
    return [
        list(dict.fromkeys(v.recipe.id.partition("-")[2] for v in shard_variants))
        for shard_variants in shard_list
    ]


@settings(max_examples=100)
@given(st.integers(1, 9), st.dictionaries(st.sampled_from(VARIANT_IDS), st.integers(0, 10**5)))
def test_shards_partition_variants_and_group_pythons(count, times):
    shard_list = shards.split_into_shards(VARIANTS, count, times)
    assert sorted(
        variant.recipe.id for shard_variants in shard_list for variant in shard_variants
    ) == sorted(VARIANT_IDS)
    assert len(shard_list) == min(count, 6)
    assert all(shard_list)
    assert sum(map(len, list_groups_per_shard(count, times))) == 6


def test_variants_sharing_objects_in_same_shard():
    assert shards.count_cache_groups(VARIANTS) == 3
    assert list_groups_per_shard(3) == [
        [f"{a}-mkl", f"{a}-none"] for a in ("cpu", "cu128", "cu130")
    ]


def test_recorded_times_balance_shards():
    times = {variant_id: 1000 if "cu130" in variant_id else 100 for variant_id in VARIANT_IDS}
    assert sorted(map(len, list_groups_per_shard(3, times))) == [1, 1, 4]
    assert ["cu130-mkl"] in list_groups_per_shard(3, times)


def test_new_cuda_time_estimated_from_recorded_times():
    times = {
        variant_id: 900 if "cu128" in variant_id else 10
        for variant_id in VARIANT_IDS
        if "cu130" not in variant_id
    }
    assert shards.estimate_build_seconds(VARIANTS, times)["cp312-cu130-mkl"] == 900


def test_shard_has_single_runner():
    variants = plan_config(MATRIX + '[[rule]]\nwhen.blas = "mkl"\nci.runner = "intel"').variants
    for shard_count in range(2, 7):
        for shard_variants in list_groups_per_shard(shard_count, variants=variants):
            assert len({group_id.rpartition("-")[2] for group_id in shard_variants}) == 1


def test_shards_consistent_across_host_architectures(project, monkeypatch, capfd):
    text = """
        [[matrix]]
        python = ["3.12"]
        accel = ["cpu", "cuda-12.8"]
        [[matrix]]
        python = ["3.12"]
        accel = ["cpu"]
        arch = ["aarch64"]
    """
    project.write_files({"pyproject.toml": SCIKIT_BUILD_PYPROJECT, "manybuild.toml": text})

    def plan_shard(shard_number, machine):
        monkeypatch.setattr(platform, "machine", lambda: machine)
        assert main(["plan", str(project.directory), f"--shard={shard_number}/2", "--json"]) == 0
        return [variant["id"] for variant in json.loads(capfd.readouterr().out)["variants"]]

    assert plan_shard(1, "x86_64") == ["cp312-cpu", "cp312-cu128"]
    assert plan_shard(2, "aarch64") == ["cp312-cpu-aarch64"]


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/2/3", "a/b"])
def test_invalid_shard_rejected(text, capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--shard", text])
    assert "is not I/N" in capfd.readouterr().err
