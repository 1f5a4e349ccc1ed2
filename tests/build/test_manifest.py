import json

import msgspec
import pytest
from support.planning import plan_recipes

from manybuild.artifacts import manifest
from manybuild.artifacts.matching import matches_recipe
from manybuild.errors import UsageError

FORMAT_1 = {
    "version": 1,
    "manybuild": "0.1.0",
    "project": "tiny",
    "artifact": {"file": "tiny.whl", "sha256": "00", "size": 1},
    "made_with": ["tiny.whl"],
    "identity": "11",
    "variants": {"cp312": "22"},
    "recipe": {"id": "cp312", "a setting of another release": 1},
    "sources": {"sha256": "33", "commit": None, "dirty": False},
    "toolchain": {"tools": ["url#44"]},
    "backend_requires": [],
    "build_requirements": ["setuptools==80.0"],
    "tests": [{"variant": "cp312", "name": "install", "result": "passed", "seconds": 0.1}],
}


def test_format_1_round_trips_and_newer_format_is_rejected(tmp_path):
    path = tmp_path / "tiny.whl.manifest.json"
    path.write_text(json.dumps(FORMAT_1))
    assert msgspec.to_builtins(manifest.read_manifest(path)) == FORMAT_1
    path.write_text(json.dumps(FORMAT_1 | {"version": 2}))
    with pytest.raises(UsageError, match="Upgrade"):
        manifest.read_manifest(path)


def test_version_0_1_0_manifest_matches_same_config():
    # A new setting must be listed in recipe._ADDED_SETTINGS, or it changes this hash.
    fingerprint = "c6a712c5915f60f47a02b186ac51c31c9bc461ed104bab8f29278546ab750ee8"
    stored_fields = {"variants": {"cp312": fingerprint}, "recipe": {"passed_env": {"B": "2"}}}
    configuration = 'matrix.python = ["3.12"]\nbuild = { env.A = "1", pass-env = ["B"] }'
    recipe = plan_recipes(configuration)["cp312"]
    assert matches_recipe(msgspec.convert(FORMAT_1 | stored_fields, manifest.Manifest), recipe)
