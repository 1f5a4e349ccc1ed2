"""Wheels, conda packages and archives from one build."""

import asyncio
import hashlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import rattler
from support import conda_tools
from support.projects import Project, run_manybuild

from manybuild.binary import artifact

ALL_OUTPUTS_SETTING = 'package.outputs = ["wheel", "conda", "archive"]'


def read_conda_index(package):
    return json.loads(artifact.read_artifact(package).metadata["info/index.json"])


@pytest.mark.slow
def test_conda_packages_of_both_abis_install_from_one_channel(project_with_toolchains, tmp_path):
    variants = project_with_toolchains.copy_saxpy_example(
        'abi = ["cxx11", "pre-cxx11"]', ALL_OUTPUTS_SETTING
    ).run_build()
    for variant in variants.values():
        assert len(variant["artifacts"]) == 3
        assert len(re.findall(r"manybuild: (compiled|reused) \S*/saxpy.cpp", variant.log)) == 1
        assert run_manybuild("verify", *variant["artifacts"]).returncode == 0
    packages = [variant.get_artifact(".conda") for variant in variants.values()]
    channels = conda_tools.create_channel(tmp_path / "channel", packages)
    for spec, abi in [("saxpy", "cxx11"), ("saxpy=*=*_precxx11_*", "pre-cxx11")]:
        conda_tools.run_micromamba("create", "-p", tmp_path / abi, *channels, spec, root=tmp_path)
        code = "import saxpy; print(saxpy.build_info())"
        output = subprocess.check_output([tmp_path / abi / "bin/python", "-c", code], text=True)
        assert output == f"accel=cpu abi={abi}\n"

    assert {v["status"] for v in project_with_toolchains.run_build().values()} == {"up-to-date"}
    packages[0].unlink()
    assert project_with_toolchains.run_build()["cp312-cxx11"]["status"] == "built"


def test_reproducible_across_directories_and_solved_by_driver(
    project_with_toolchains, toolchains, tmp_path
):
    def build_artifacts(project):
        """The marker that forces a cache miss is in a comment, which no artifact contains."""
        project.copy_saxpy_example(
            'accel = ["cpu", "cuda-12.8"]', f'{ALL_OUTPUTS_SETTING}\nbuild.gpu-archs = ["9.0+PTX"]'
        )
        sources = [path for path in project.directory.glob("src/*") if path.suffix != ".hpp"]
        project.write_files({f"src/{path.name}": path.read_text() for path in sources})
        variants = project.run_build().values()
        assert all(
            f"compiled {name}" in re.sub(r"/\S*/", "", "".join(v.log for v in variants))
            for name in ("gpu.cu", "saxpy.cpp")
        )
        return [Path(path) for variant in variants for path in variant["artifacts"]]

    first_artifacts, second_artifacts = (
        build_artifacts(project_with_toolchains),
        build_artifacts(Project(tmp_path / "somewhere/else entirely")),
    )
    hashes = [
        {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in paths}
        for paths in (first_artifacts, second_artifacts)
    ]
    assert len(hashes[0]) == 6
    assert hashes[0] == hashes[1]

    channels = conda_tools.create_channel(
        tmp_path / "channel", [p for p in first_artifacts if p.suffix == ".conda"]
    )
    for driver, build_string in [("12.9", "py312_cu128_"), ("11.8", "py312_1"), ("", "py312_1")]:
        options = ["create", "--dry-run", "-n", "unused", *channels, "saxpy"]
        plan = conda_tools.run_micromamba(
            *options, root=tmp_path, env={"CONDA_OVERRIDE_CUDA": driver}
        )
        (selected_package,) = (
            package for package in plan["actions"]["LINK"] if package["name"] == "saxpy"
        )
        assert selected_package["build"].startswith(build_string)

    def solve_for_gpu(capability):
        versions = {"__glibc": "2.28", "__unix": "0", "__linux": "5", "__cuda": "12.9"}
        virtual_packages = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
            )
            for name, version in (versions | {"__cuda_arch": capability}).items()
        ]
        solution = rattler.solve(
            [(tmp_path / "channel").as_uri(), "conda-forge"],
            ["saxpy"],
            gateway=rattler.Gateway(cache_dir=toolchains / "downloads/repodata"),
            virtual_packages=virtual_packages,
        )
        return next(r.file_name for r in asyncio.run(solution) if r.name.normalized == "saxpy")

    assert "_cu128_" in solve_for_gpu("12.0")
    assert "_cu128_" not in solve_for_gpu("8.6")


@pytest.mark.parametrize("is_abi3", [False, True])
def test_conda_package_dependencies_scripts_and_license(
    project_with_toolchains, toolchains, is_abi3
):
    source = "#include <xxhash.h>\nint answer(void) { return XXH_versionNumber() > 0; }\n"
    setup = (
        """entry_points={"console_scripts": ["tiny-answer = tiny:answer"]}, install_requires=["""
    )
    setup += """"typing-extensions>=4", "pywin32; os_name == 'nt'"]"""
    extension = 'libraries=["xxhash"]'
    if is_abi3:
        setup += ', options={"bdist_wheel": {"py_limited_api": "cp311"}}'
        extension += ', py_limited_api=True, define_macros=[("Py_LIMITED_API", "0x030B0000")]'
    project_with_toolchains.write_setuptools_project(
        source, extension=extension, setup=setup
    ).write_files({"LICENSE": "terms"})
    variant = project_with_toolchains.write_config(
        """
        toolchain.packages = ["xxhash"]
        package.outputs = ["conda"]
        test.command = "tiny-answer || test $? = 1"
        """,
        python=["3.12", "3.13"] if is_abi3 else ["3.12"],
    ).run_build()["cp312"]
    package = variant.get_artifact(".conda")
    depends = read_conda_index(package)["depends"]
    python_specs = (
        ["python >=3.11", "python-gil"]
        if is_abi3
        else ["python 3.12.*", "python_abi 3.12.* *_cp312"]
    )
    assert depends[:-1] == ["__glibc >=2.28", *python_specs, "typing_extensions >=4"]
    assert re.fullmatch(r"xxhash >=[\d.]+,<[\d.]+a0", depends[-1])
    members = [member.path for member in artifact.read_artifact(package).members]
    assert "info/licenses/LICENSE" in members
    assert not any("libxxhash" in name for name in members)


def test_per_variant_name_description_and_requirements(project_with_toolchains):
    project_with_toolchains.write_setuptools_project(
        setup='install_requires=["six"], long_description="Long."'
    ).write_config("""
        matrix.blas = ["mkl"]
        [package]
        name = "tiny-nightly"
        version = "2.0+own"
        requires = ["six>=1.16"]
        summary = "With {blas}"
        description = "Built with {blas}."
    """)
    variant = project_with_toolchains.build_single_variant(
        "--nightly", env={"SOURCE_DATE_EPOCH": "1800000000"}
    )
    stem = "tiny_nightly-2.0.dev20270115+own.mkl"
    assert variant.wheel.name.startswith(f"{stem}-")
    metadata = variant.read_wheel_members()[f"{stem}.dist-info/METADATA"].decode()
    assert re.findall("Requires-Dist: (.*)", metadata) == ["six>=1.16"]
    assert "\nSummary: With mkl\n" in metadata
    assert "\n\nBuilt with mkl.\n\nLong." in metadata


def test_debug_symbols_are_stripped_or_split(project_with_toolchains, tmp_path):
    project_with_toolchains.write_setuptools_project(
        extension='extra_compile_args=["-g"]'
    ).write_config("""
        matrix.symbols = ["strip", "split"]
        package.debug-symbols = "{symbols}"
    """)
    stripped_variant, split_variant = project_with_toolchains.run_build().values()
    assert not any(
        b".debug_info" in v.extract_binary(tmp_path).read_bytes()
        for v in (stripped_variant, split_variant)
    )
    (debug_file,) = split_variant.extract_archive(tmp_path, ".debug.tar.gz").iterdir()
    assert b".debug_info" in debug_file.read_bytes()
    assert debug_file.name.encode() in split_variant.extract_binary(tmp_path).read_bytes()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs the system g++")
def test_system_compiler_links_relocated_archive(project_with_toolchains, toolchains, tmp_path):
    project_with_toolchains.copy_saxpy_example()
    project_with_toolchains.write_files({"manybuild.toml": 'build.backend = "cmake"'}).commit_all()
    variant = project_with_toolchains.build_single_variant()
    assert variant["id"] == "default"
    assert variant.get_artifact(".gz").name == "saxpy-1.0.0-manylinux_2_28_x86_64.tar.gz"
    prefix = variant.extract_archive(tmp_path)
    assert len(json.loads((prefix / "BUILD-INFO.json").read_text())["commit"]) == 40
    assert (prefix / "share/saxpy/licenses/LICENSE").exists()
    assert not any(bytes(toolchains) in p.read_bytes() for p in prefix.rglob("*") if p.is_file())
    source = """
        #include <saxpy/saxpy.hpp>
        int main() { return saxpy::compute(2, {3}, {1})[0]; }
    """
    assert conda_tools.run_cmake_consumer(prefix, "saxpy", source, tmp_path) == 7
