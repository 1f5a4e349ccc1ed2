import pytest
from support.compile_harness import CompileHarness
from support.conda_tools import install_conda_packages


@pytest.fixture
def gcc_harness(tmp_path):
    """A compile harness that uses the host's gcc."""
    return CompileHarness(tmp_path)


@pytest.fixture
def clang_harness(tmp_path, toolchains):
    return CompileHarness(tmp_path, install_conda_packages("clang 19.*") / "bin/clang")


@pytest.fixture(params=["gcc", "clang"])
def harness(request, toolchains):
    return request.getfixturevalue(f"{request.param}_harness")
