"""The Pythons, GPUs and CPUs on which a conda package can be installed."""

import json

import pytest
import rattler
from support.binary_factory import BinaryFactory, make_recipe
from support.projects import run_manybuild

from manybuild.binary import artifact
from manybuild.cache.directory import Cache
from manybuild.package import conda_depends, conda_pythons
from manybuild.package.wheel_file import UnpackedWheel
from manybuild.toolchain import conda, requests


def test_abi3_wheel_gives_one_package_per_requirement_set(project_with_toolchains):
    setup = """install_requires=["six; python_version >= '3.13'"], """
    setup += 'options={"bdist_wheel": {"py_limited_api": "cp311"}}'
    extension = 'py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x030B0000")]'
    project_with_toolchains.write_setuptools_project(extension=extension, setup=setup)
    project_with_toolchains.write_config('package.outputs = ["conda"]', python=["3.12", "3.13"])
    project_with_toolchains.write_files({".gitignore": "dist"}).commit_all()
    packages = {}
    for path in project_with_toolchains.run_build()["cp312"]["artifacts"]:
        index = json.loads(
            artifact.read_artifact(project_with_toolchains.directory / path).metadata[
                "info/index.json"
            ]
        )
        tests = json.loads(
            (project_with_toolchains.directory / f"{path}.manifest.json").read_text()
        )["tests"]
        tested_variants = [test["variant"] for test in tests if test["name"] == "install"]
        packages[index["build"].partition("_")[0]] = (index["depends"][1:], tested_variants)
    assert packages == {
        "py311abi3": (["python <3.13.0a0,>=3.11", "python-gil"], ["cp312"]),
        "py313abi3": (["python >=3.11,>=3.13", "python-gil", "six"], ["cp313"]),
    }

    assert {variant["status"] for variant in project_with_toolchains.run_build().values()} == {
        "up-to-date"
    }
    result = run_manybuild("publish", "dist", "--check", cwd=project_with_toolchains.directory)
    assert result.returncode == 0, result.stdout + result.stderr
    output_directory = project_with_toolchains.directory / "dist"
    assert run_manybuild("index", output_directory).returncode == 0
    repodata = json.loads((output_directory / "conda/linux-64/repodata.json").read_text())
    assert len(repodata["packages.conda"]) == 2


def test_python_ranges(tmp_path):
    factory = BinaryFactory(tmp_path)

    def split_packages(tags, requires, pythons):
        path = factory.create_wheel({}, tags=f"{tags}-linux_x86_64", requires=requires)
        wheel = UnpackedWheel(path, path.with_name("unpacked"))
        ranges = conda_pythons.split_by_requirements(make_recipe(), wheel, pythons)
        assert wheel.supports_multiple_pythons
        return [
            (python_range.tag, python_range.depends, python_range.pythons)
            for python_range in ranges
        ]

    requires = ["numpy<2; python_version < '3.12'", "numpy>=2; python_version >= '3.12'"]
    requires += ["tomli; python_version < '3.9'"]
    assert split_packages("py3-none", requires, ["3.11", "3.12", "3.14t"]) == [
        ("py39", ["python <3.12.0a0,>=3.9", "numpy <2"], ["3.11"]),
        ("py312", ["python >=3.12", "numpy >=2"], ["3.12", "3.14t"]),
    ]
    assert split_packages("cp315-abi3.abi3t", requires, ["3.15", "3.15t"]) == [
        ("py315abi3t", ["python >=3.15", "numpy >=2"], ["3.15", "3.15t"])
    ]


@pytest.mark.parametrize(
    ("gpu_archs", "expected"),
    [
        ("sm_75 sm_80 sm_90 compute_90", "7.5 8.0 8.9 9.0 10.0 10.3 12.0"),
        ("sm_70 sm_90a sm_100a", "7.0 7.5 9.0 10.0"),
        ("sm_86 sm_100f lto_70", "8.9 10.0 10.3"),
    ],
)
def test_gpu_constraint_matches_compatible_capabilities(gpu_archs, expected):
    (constraint,) = conda_depends.format_gpu_constraints(gpu_archs.split(), "x86_64", "12.8")
    spec = rattler.VersionSpec(rattler.MatchSpec(constraint).version)
    capabilities = ["6.1", "7.0", "7.5", "8.0", "8.9", "9.0", "10.0", "10.3", "12.0"]
    assert [
        capability for capability in capabilities if spec.matches(rattler.Version(capability))
    ] == expected.split()


@pytest.mark.parametrize(
    ("targets", "arch", "cuda", "expected"),
    [
        ("sm_80", "aarch64", "13.0", ">=8.0,<8.7|>=8.8,<9.0"),
        ("sm_80", "aarch64", "13.2", ">=8.0,<9.0"),
        ("sm_80 compute_80", "aarch64", "12.8", ">=8.0"),
        ("sm_87", "aarch64", "13.2", ">=8.7,<8.8"),
        ("sm_70 sm_90 compute_90", "x86_64", "12.8", ">=7.0,<8.0|>=9.0"),
    ],
)
def test_gpu_constraint_for_integrated_gpus(targets, arch, cuda, expected):
    assert conda_depends.format_gpu_constraints(targets.split(), arch, cuda) == [
        f"__cuda_arch {expected}"
    ]


def test_solver_selects_baseline_microarchitecture(toolchains):
    request = requests.get_libraries_request("x86_64", "2.28", None, ["_x86_64-microarch-level"])
    (package,) = conda.solve_packages(request, Cache.from_environment().downloads_directory)
    assert "/_x86_64-microarch-level-1-" in package
