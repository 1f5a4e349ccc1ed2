"""The files that commit 7251e5c wrote are read without loss, and written with the same keys."""

import hashlib
import io
import json
import shutil
import tomllib
import zipfile

import pytest
import zstandard
from support.binary_factory import BinaryFactory, create_tar_bytes

from golden.scenario import (
    CPU_VARIANT,
    GOLDEN_DIRECTORY,
    GPU_VARIANT,
    PASSING_VARIANTS,
    Scenario,
    serialize_recipes,
)

STORED_DIRECTORY = GOLDEN_DIRECTORY / "data/7251e5c"
# The optional keys of a request. Recording them would download torch.
TORCH_LOCK_ENTRIES = """
[[conda]]
packages = ["https://example.org/conda-forge/linux-64/pytorch-2.6.0-cuda126_0.conda"]
request = { part = "libraries", platform = "linux-64", glibc = "2.28", cuda = "12.6", specs = ["pytorch"] }

[[python]]
pins = []
request = { python = "3.12", arch = "x86_64", requires = [], torch = "2.9.0+cpu", torch_index = "https://example.org/torch" }
"""  # noqa: E501


def read_json(path):
    return json.loads(path.read_text())


def project_onto(actual, expected):
    """Return `actual` without the object keys that `expected` lacks, at any depth."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: project_onto(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(project_onto, actual, expected, strict=True))
    return actual


def assert_superset(actual, expected):
    assert project_onto(actual, expected) == expected


def create_conda_package(name):
    """Return a .conda file that holds only its index.json."""
    stem = name.removesuffix(".conda")
    package, version, build = stem.split("-")
    index = {"name": package, "version": version, "build": build, "build_number": 0}
    info = create_tar_bytes({"info/index.json": json.dumps(index | {"subdir": "linux-64"})})
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(f"info-{stem}.tar.zst", zstandard.compress(info))
        archive.writestr(f"pkg-{stem}.tar.zst", zstandard.compress(create_tar_bytes({})))
    return buffer.getvalue()


@pytest.fixture
def scenario(tmp_path):
    return Scenario(tmp_path)


@pytest.fixture
def stored_output(scenario, tmp_path):
    """The stored output directory, with generated artifacts whose hashes its manifests record."""
    directory = shutil.copytree(STORED_DIRECTORY / "output", scenario.output_directory)
    binary_factory = BinaryFactory(tmp_path)
    for manifest_path in directory.glob("*.manifest.json"):
        manifest = read_json(manifest_path)
        name = manifest["artifact"]["file"]
        if name.endswith(".conda"):
            content = create_conda_package(name)
        else:
            stem = "-".join(name.split("-")[:2])
            content = binary_factory.create_wheel({}, stem=stem).read_bytes()
        (directory / name).write_bytes(content)
        manifest["artifact"] |= {
            "sha256": hashlib.sha256(content).hexdigest(),
            "size": len(content),
        }
        manifest_path.write_text(json.dumps(manifest))
    return directory


def test_recipes_keep_their_serialization(scenario):
    recipes = map(json.loads, (STORED_DIRECTORY / "recipes.jsonl").read_text().splitlines())
    assert_superset(serialize_recipes(scenario), {recipe["id"]: recipe for recipe in recipes})


def test_stored_manifests_match_the_recipes_and_survive_a_merge(scenario, stored_output, tmp_path):
    release = scenario.run_json("publish", stored_output, "--check", *PASSING_VARIANTS)
    assert (release["variants"], release["findings"]) == ([CPU_VARIANT, GPU_VARIANT], [])

    index = scenario.run_json("index", tmp_path / "merged", "--merge", stored_output)
    manifest_paths = list(stored_output.glob("*.manifest.json"))
    assert len(index["files"]) == len(release["files"]) == len(manifest_paths) == 4
    for path in manifest_paths:
        assert_superset(read_json(tmp_path / "merged" / path.name), read_json(path))


def test_report_returns_every_field_of_stored_records(scenario, stored_output):
    report = scenario.run_json("report", stored_output)
    matrix = read_json(stored_output / "logs/_matrix.json")
    assert_superset(report["skipped"], matrix["skipped"])
    assert [variant["id"] for variant in report["variants"]] == list(matrix["variants"])
    for variant in report["variants"]:
        record = read_json(stored_output / f"logs/{variant['id']}.json")
        assert_superset(variant["record"], record)
        assert variant["status"] == record["status"]


def test_stored_times_survive_an_update(scenario, stored_output):
    shutil.copy(STORED_DIRECTORY / "manybuild.times", scenario.times_file)
    expected = tomllib.loads(scenario.times_file.read_text())
    assert list(expected["seconds"]) == [CPU_VARIANT, GPU_VARIANT]
    (stored_output / f"logs/{GPU_VARIANT}.json").unlink()  # Its time is now in the file alone.
    scenario.run_json("ci", "times")
    assert_superset(tomllib.loads(scenario.times_file.read_text()), expected)


def test_stored_lock_pins_every_request_of_its_variant(scenario):
    shutil.copy(STORED_DIRECTORY / "manybuild.lock", scenario.lock_file)
    lock = tomllib.loads(scenario.lock_file.read_text())
    (changed,) = scenario.run_json("diff", "--base", "HEAD", "--only", CPU_VARIANT)["changed"]
    expected = {"build requirement pins": set(lock["python"][0]["pins"])}
    for entry in lock["conda"]:
        file_names = {url.partition("#")[0].rpartition("/")[2] for url in entry["packages"]}
        expected[f"{entry['request']['part']} pins"] = file_names
    assert {change["key"]: set(change["added"]) for change in changed["changes"]} == expected


def test_stored_lock_entries_survive_locking_another_variant(scenario, toolchains):
    text = (STORED_DIRECTORY / "manybuild.lock").read_text() + TORCH_LOCK_ENTRIES
    # The stored URLs cannot be downloaded, so no request of this run may match a stored entry.
    text = text.replace('"linux-64"', '"linux-aarch64"').replace('"x86_64"', '"aarch64"')
    scenario.lock_file.write_text(text)
    scenario.run_json("lock", "--only", CPU_VARIANT)
    stored, rewritten = tomllib.loads(text), tomllib.loads(scenario.lock_file.read_text())
    for table in ("conda", "python"):
        assert len(rewritten[table]) > len(stored[table])
        for entry in stored[table]:
            assert entry in [project_onto(candidate, entry) for candidate in rewritten[table]]
    for pin, hashes in stored["hashes"].items():
        assert set(hashes) <= set(rewritten["hashes"][pin])


def test_stored_site_entries_regenerate_the_same_pages(scenario):
    stored_site = STORED_DIRECTORY / "site"
    site = shutil.copytree(stored_site, scenario.site_directory)
    entries = list(map(read_json, sorted(site.glob("*.entry.json"))))
    for entry in entries:  # A published artifact is checked by its size alone.
        directory = site / entry["listing"] if entry["conda"] else site
        (directory / entry["file"]).write_bytes(bytes(entry["size"]))
    pages = [path for name in ("index.*", "repodata.json") for path in site.rglob(name)]
    for page in pages:
        page.unlink()

    index = scenario.run_json("index", site)
    assert index["left_out"] == []
    assert sorted(file["sha256"] for file in index["files"]) == sorted(e["sha256"] for e in entries)
    for page in pages:
        stored_page = stored_site / page.relative_to(site)
        if page.suffix == ".json":
            assert_superset(read_json(page), read_json(stored_page))
        else:
            stored_links = {line for line in stored_page.read_text().splitlines() if "href" in line}
            assert stored_links
            assert stored_links <= set(page.read_text().splitlines())
    scan_cache = read_json(site / ".manybuild-memo.json")["known"]
    for entry in entries:
        assert_superset(scan_cache[entry["file"]]["entry"], entry)
