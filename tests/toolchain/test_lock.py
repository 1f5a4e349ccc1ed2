import tomllib

from manybuild.toolchain import lockfile
from manybuild.toolchain.requests import CondaRequest, PythonRequest

FORMAT_1_LOCKFILE = """
version = 1
[[conda]]
packages = ["https://conda.anaconda.org/conda-forge/linux-64/make-4.4.1-h1_0.conda#00"]
request = { part = "tools", platform = "linux-64", glibc = "2.28", specs = ["make"] }
[[python]]
pins = ["six==1.17.0"]
request = { python = "3.12", arch = "x86_64", requires = ["six"] }
[hashes]
"six==1.17.0" = ["sha256:00"]
"""


def test_format_1_round_trip(tmp_path):
    path = tmp_path / "manybuild.lock"
    path.write_text(FORMAT_1_LOCKFILE)
    lock = lockfile.read_lockfile(path)
    assert lock.python == {
        PythonRequest(python="3.12", arch="x86_64", requires=("six",)): {
            "six==1.17.0": ["sha256:00"]
        }
    }
    assert (
        CondaRequest(part="tools", platform="linux-64", glibc="2.28", specs=("make",)) in lock.conda
    )
    lockfile.write_lockfile(path, lock)
    assert tomllib.loads(path.read_text()) == tomllib.loads(FORMAT_1_LOCKFILE)


def test_unusable_lock_fails_before_download(project, tmp_path):
    project.write_config()
    for text, message in [("version = 2", "Upgrade"), (FORMAT_1_LOCKFILE, "Run manybuild lock")]:
        result = project.write_files({"manybuild.lock": text}).run_command("build")
        assert (result.returncode, message in result.stderr) == (2, True)
        assert (project.directory / "manybuild.lock").read_text() == text
    assert not list(tmp_path.glob("cache/downloads/*/"))


def test_lock_determines_installed_versions(project_with_toolchains):
    source = "int answer(void) { return VERSION; }\n"
    project_with_toolchains.write_setuptools_project(
        source, setup='setup_requires=["six"]'
    ).write_config("""
        build.requires = ["iniconfig"]
        build.before = '''
            major=$(python -c 'import importlib.metadata as m; print(m.version("iniconfig")[0])')
            sed -i "s/VERSION/$major/" core.c
        '''
    """)
    path = project_with_toolchains.directory / "manybuild.lock"
    assert project_with_toolchains.build_single_variant().answer > 1
    assert not path.exists()

    assert project_with_toolchains.run_command("lock").returncode == 0
    assert project_with_toolchains.build_single_variant()["status"] == "up-to-date"
    lock = lockfile.read_lockfile(path)
    assert any(
        pin.startswith("six==") for request_pins in lock.python.values() for pin in request_pins
    )
    for request, request_pins in lock.python.items():
        other_pins = {
            pin: hashes for pin, hashes in request_pins.items() if not pin.startswith("iniconfig")
        }
        lock.python[request] = other_pins | {"iniconfig==1.1.1": []}
    lockfile.write_lockfile(path, lock)
    lock_bytes = path.read_bytes()

    assert project_with_toolchains.build_single_variant().answer == 1
    assert project_with_toolchains.run_command("lock").returncode == 0
    assert path.read_bytes() == lock_bytes
