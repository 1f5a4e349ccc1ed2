"""The README's install commands, run by pip and uv over an installed CPU build."""

import re
import sys
import zipfile

import pytest
from support.installers import UserEnvironment, serve_directory

from manybuild.plan.torch import PYTORCH_INDEX

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
MATRIX = 'matrix.accel = ["cpu", "cuda-13.2"]\n'
CPU_DEFAULT = 'package.default.accel = "cpu"\n'

pytestmark = pytest.mark.parametrize("tool", ["pip", "uv"])


def add_wheel(index, name, version, *requirements):
    """Add a wheel to the directory `index`. Its module contains its name and version."""
    stem = f"{name.replace('-', '_')}-{version}"
    headers = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    members = {
        f"{name.partition('-')[0]}.py": f"# {stem}",
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}"
        ),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        f"{stem}.dist-info/RECORD": "",
    }
    members[f"{stem}.dist-info/RECORD"] = "".join(f"{member},,\n" for member in members)
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := index / name / f"{stem}-py3-none-any.whl", "w") as archive:
        for member, text in members.items():
            archive.writestr(member, text)
    return path


@pytest.fixture
def server_url(tmp_path):
    with serve_directory(tmp_path) as (url, _):
        yield url


@pytest.fixture
def pypi(tmp_path):
    """The default index. Its CPU wheel is newer than every wheel on the project's own index."""
    add_wheel(tmp_path / "pypi", "tiny", "2.0")
    add_wheel(tmp_path / "pypi", "dependency", "1.0")
    return tmp_path / "pypi"


@pytest.fixture
def environment(tool, tmp_path, server_url, pypi):
    environment = UserEnvironment(tmp_path / "venv", tool, f"{server_url}/pypi")
    environment.run_script("pip install tiny", tool="uv")
    return environment


def get_command(run_ci, accel):
    (row,) = (line for line in run_ci("readme").splitlines() if f"`{accel}`" in line)
    return re.findall(r"`(pip [^`]*)`", row)[0]


@pytest.mark.parametrize(
    ("naming", "is_remote", "expected"),
    [
        ("local", True, "tiny-1.0+cu132"),
        ("local", False, "tiny-1.0+cu132"),
        ("suffix", True, "tiny_cu132-1.0"),
    ],
)
def test_a_static_index_replaces_a_newer_cpu_wheel(
    release_project, run_ci, environment, server_url, naming, is_remote, expected
):
    settings = f'{MATRIX}{CPU_DEFAULT}package.naming = "{naming}"\n'
    if is_remote:
        settings += f'ci.index-url = "{server_url}/site"'
    release_project.dist = (
        release_project.site if is_remote else release_project.project.directory / "dist"
    )
    release_project.write_config(settings, python=[PYTHON]).write_release(
        headers="Requires-Dist: dependency\n"
    )
    release_project.run_index()
    environment.run_script(get_command(run_ci, "cuda-13.2"), cwd=release_project.project.directory)
    assert environment.list_distributions() == {expected, "dependency-1.0"}
    assert "-cu132'" in (environment.site_packages / "tiny.py").read_text()


def test_a_server_with_one_index_serves_each_label(
    release_project, run_ci, environment, server_url, tmp_path
):
    for version in ("1.0", "1.0+cu132"):
        add_wheel(tmp_path / "server/simple", "tiny", version)
    settings = f'ci.publish = "{server_url}/upload"\nci.index-url = "{server_url}/server"'
    release_project.write_config(MATRIX + CPU_DEFAULT + settings, python=[PYTHON])
    assert "Replace `VERSION`" in run_ci("readme")
    for accel, expected in [("cuda-13.2", "tiny-1.0+cu132"), ("cpu", "tiny-1.0")]:
        environment.run_script(get_command(run_ci, accel).replace("VERSION", "1.0"))
        assert environment.list_distributions() == {expected}


def test_the_default_variant_on_pypi_replaces_a_labelled_wheel(
    release_project, run_ci, environment, tmp_path
):
    cpu_wheel = add_wheel(tmp_path / "other", "tiny", "2.0+cpu")
    environment.run_script(f"pip install {cpu_wheel}", tool="uv")
    settings = 'package.default.accel = "cuda-13.2"\n'
    settings += '[[rule]]\nwhen = { accel = "cuda-13.2" }\nci.publish = "pypi"'
    release_project.write_config(MATRIX + settings, python=[PYTHON])
    environment.run_script(get_command(run_ci, "cuda-13.2"))
    assert environment.list_distributions() == {"tiny-2.0"}


def test_suffix_wheels_on_pypi_get_their_flavor_of_torch(
    release_project, run_ci, environment, server_url, pypi, tmp_path
):
    add_wheel(pypi, "torch", "2.16.0")
    add_wheel(tmp_path / "pytorch/cpu", "torch", "2.16.0+cpu")
    for name in ("tiny-cpu", "tiny-cu132"):
        add_wheel(pypi, name, "1.0", "torch==2.16.0")
    settings = 'matrix.torch = ["2.16.0"]\npackage.default.torch = "2.16.0"\n'
    settings += 'package.naming = "suffix"\nci.publish = "pypi"'
    release_project.write_config(MATRIX + settings, python=[PYTHON])
    for accel, wheel, torch in [
        ("cpu", "tiny_cpu-1.0", "torch-2.16.0+cpu"),
        ("cuda-13.2", "tiny_cu132-1.0", "torch-2.16.0"),
    ]:
        command = get_command(run_ci, accel).replace(PYTORCH_INDEX, f"{server_url}/pytorch")
        environment.run_script(command)
        assert environment.list_distributions() == {wheel, torch}
        assert (environment.site_packages / "tiny.py").read_text() == f"# {wheel}"
