import shutil

import pytest
from support.faults import SYSTEM_TOOLCHAIN_SETTING, seed_cache, write_library_project


@pytest.fixture
def private_cache(project_with_toolchains, toolchains, tmp_path, monkeypatch):
    """A private cache with the downloads that the library project needs, and their URLs."""
    write_library_project(project_with_toolchains, extra_config=SYSTEM_TOOLCHAIN_SETTING)
    urls = seed_cache(
        cache := tmp_path / "own", toolchains, project_with_toolchains.build_single_variant()
    )
    shutil.rmtree(project_with_toolchains.directory / "dist")
    monkeypatch.setenv("MANYBUILD_CACHE", str(cache))
    yield cache, urls
    shutil.rmtree(cache)
