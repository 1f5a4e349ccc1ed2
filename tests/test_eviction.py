import json
import os

import pytest
from support.projects import run_manybuild

from manybuild.cache import eviction
from manybuild.cache.directory import Cache
from manybuild.cache.inventory import COMPLETE_MARKER
from manybuild.compile.cache.entry_format import encode_entry

MB = 1 << 20


def pack_object(path, content):
    """Return an entry of the object cache for `path`, in the format of version 0.1.0."""
    return encode_entry([path.parent.name + path.name, [content], b"", b""])


def populate_cache(cache):
    """Create four 1 MiB entries, oldest first. The newest shares its file with a download."""
    files = [
        cache.toolchains_directory / "compiler-old/file",
        cache.objects_directory / "ab" / ("c" * 62),
        cache.builds_directory / "project/file",
        cache.toolchains_directory / "compiler-new/file",
    ]
    for age, file in enumerate(files):
        file.parent.mkdir(parents=True)
        file.write_bytes(pack_object(file, os.urandom(MB)))
        timestamp_file = file if "objects" in file.parts else file.with_name(COMPLETE_MARKER)
        timestamp_file.touch()
        os.utime(timestamp_file, (age + 1, age + 1))
    download = cache.downloads_directory / "conda/gcc-1-0"
    download.mkdir(parents=True)
    os.link(files[-1], download / "file")
    os.utime(download, (0, 0))
    (metadata_directory := files[-1].with_name("conda-meta")).mkdir()
    (metadata_directory / f"{download.name}.json").touch()
    return [*files, download]


def test_lru_eviction_counts_hard_links_once():
    paths = populate_cache(Cache.from_environment())
    assert 4 * MB <= json.loads(run_manybuild("cache", "--json").stdout)["size"] < 5 * MB
    assert run_manybuild("cache", "--prune", "2.5MiB").returncode == 0
    assert [path for path in paths if path.exists()] == paths[2:]
    assert run_manybuild("cache", "--prune", "much").returncode == 2


def test_automatic_prune_skips_locked_cache():
    cache = Cache.from_environment()
    paths = populate_cache(cache)
    (cache.root / "pruned").touch()
    os.utime(cache.root / "pruned", (0, 0))
    with cache.acquire_lock("cache", shared=True):
        eviction.prune_if_due(cache, 1)
    assert all(path.exists() for path in paths)
    eviction.prune_if_due(cache, 1)
    assert not any(path.exists() for path in paths)


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("content")


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", ["clean --all", "cache --prune 1B"])
def test_only_owned_entries_removed_from_unmarked_cache(tmp_path, command):
    owned_files = {
        *(f"objects/{name}" for name in (f"ab/{'c' * 62}", f"history/{'d' * 32}")),
        *("downloads/uv/CACHEDIR.TAG", "downloads/conda/gcc-1-0/info/index.json"),
        *("work/app-0123456789/cp312/a.o", "work/app-0123456789-cluster/cp312/a.o"),
        *("toolchains/python-0123456789ab/partial", f"sources/sdist-{'0' * 16}/{COMPLETE_MARKER}"),
    }
    locks = ["project-app-0123456789", "app-0123456789-cluster-cp312", "python-0123456789ab"]
    user_files = {
        *("work/thesis/draft.tex", "work/backup-2024010112/a", "work/cache/a", "sources/main.c"),
        *("objects/teapot.obj", "objects/ab/notes.txt", "downloads/dataset.tar"),
        *("toolchains/gcc-14/bin/gcc", "solutions/exercise.json", f"solutions/{'a' * 32}.json"),
        *(f"objects/ab/{digit * 62}" for digit in "ef"),
    }
    root = tmp_path / "old"
    write_files(root, [*owned_files, *user_files, *(f"locks/{name}" for name in locks)])
    (entry := root / "objects/ab" / ("c" * 62)).write_bytes(pack_object(entry, b"code"))
    (root / "objects/ab" / ("e" * 62)).write_bytes(encode_entry("the user's compressed data"))
    result = run_manybuild(*command.split(), env={"MANYBUILD_CACHE": str(root)}, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert list_files(root) & (owned_files | user_files) == user_files


def test_clean_removes_solutions_and_source_build_markers(tmp_path):
    root = tmp_path / "old"
    write_files(root, [f"solutions/{'a' * 32}.json", f"locks/{'a' * 32}"])
    (root / f"solutions/{'b' * 32}.json").write_text("true")
    run_manybuild("clean", "--all", env={"MANYBUILD_CACHE": str(root)}, cwd=tmp_path)
    assert not list_files(root / "solutions")


def test_an_unmarked_cache_with_only_objects_is_accepted(tmp_path):
    (entry := tmp_path / "old/objects/ab" / ("c" * 62)).parent.mkdir(parents=True)
    entry.write_bytes(pack_object(entry, b"code"))
    env = {"MANYBUILD_OBJECT_CACHE": str(tmp_path / "old")}
    assert run_manybuild("clean", "--compile-cache", env=env, cwd=tmp_path).returncode == 0
    assert not entry.exists()


@pytest.mark.parametrize(
    ("variable", "names"),
    [
        ("MANYBUILD_CACHE", ["downloads/conda/installer.sh", "downloads/conda/environment.lock"]),
        ("MANYBUILD_CACHE", ["downloads/repodata/repomd.xml", "downloads/bazel/notes.txt"]),
        ("MANYBUILD_OBJECT_CACHE", ["objects/teapot.obj"]),
        ("MANYBUILD_OBJECT_CACHE", [f"objects/ab/{'c' * 38}"]),  # A store with SHA-1 names.
        ("MANYBUILD_OBJECT_CACHE", [f"objects/ab/{'c' * 62}"]),  # One with SHA-256 names.
        # A bare git repository with SHA-256 object names.
        ("MANYBUILD_OBJECT_CACHE", [f"objects/ab/{'c' * 62}", "objects/info/packs"]),
    ],
)
def test_user_directory_is_rejected_as_cache(tmp_path, variable, names):
    write_files(root := tmp_path / "home", names)
    result = run_manybuild("clean", "--all", env={variable: str(root)}, cwd=tmp_path)
    assert result.returncode == 2
    assert "is not a cache" in result.stderr
    assert f"Set {variable} to" in result.stderr
    assert list_files(root) == set(names)
