"""Record golden data from a manybuild executable.

PYTHONPATH=tests .venv/bin/python -m golden EXECUTABLE NAME [--stored-files]
"""

import argparse
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from golden.key_paths import collect_key_paths, write_key_paths
from golden.scenario import ARTIFACT_SUFFIXES, GOLDEN_DIRECTORY, run_scenario, serialize_recipes


def export_stored_files(scenario, destination, cache_directory):
    """Copy the text files that a user keeps to `destination`, without local paths and hosts."""
    output_files = [
        *scenario.output_directory.glob("*.manifest.json"),
        *scenario.output_directory.glob("logs/[c_]*.json"),
    ]
    site_files = [
        path
        for path in scenario.site_directory.rglob("*")
        if path.is_file() and path.suffix not in ARTIFACT_SUFFIXES
    ]
    sources = {
        "manybuild.lock": scenario.root / "manybuild.lock",
        "manybuild.times": scenario.times_file,
        **{f"output/{path.relative_to(scenario.output_directory)}": path for path in output_files},
        **{f"site/{path.relative_to(scenario.site_directory)}": path for path in site_files},
    }
    for name, source in sources.items():
        text = source.read_text().replace(str(scenario.root), "/example")
        text = text.replace(str(cache_directory), "/example/cache")
        text = re.sub(r"https?://[^\s\"]+?/conda-forge/", "https://example.org/conda-forge/", text)
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (destination / name).write_text(text)
    recipe_lines = (json.dumps(recipe) + "\n" for recipe in serialize_recipes(scenario).values())
    (destination / "recipes.jsonl").write_text("".join(recipe_lines))


def main():
    parser = argparse.ArgumentParser(prog="golden", description=__doc__.splitlines()[0])
    parser.add_argument("executable", type=Path, help="the manybuild to record")
    parser.add_argument("name", help="the directory below data/ to replace")
    parser.add_argument("--stored-files", action="store_true", help="also record its stored files")
    arguments = parser.parse_args()
    default_cache = os.environ.get("MANYBUILD_TEST_CACHE") or user_cache_path("manybuild-tests")
    cache_directory = os.environ.setdefault("MANYBUILD_CACHE", str(default_cache))
    destination = GOLDEN_DIRECTORY / "data" / arguments.name
    with tempfile.TemporaryDirectory() as root:
        scenario = run_scenario(Path(root).resolve(), [arguments.executable.absolute()])
        shutil.rmtree(destination, ignore_errors=True)
        destination.mkdir(parents=True)
        write_key_paths(destination / "key_paths.tsv", collect_key_paths(scenario.documents))
        if arguments.stored_files:
            export_stored_files(scenario, destination, cache_directory)


main()
