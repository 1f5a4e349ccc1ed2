"""Failures that are detected before anything is downloaded or compiled."""

import shutil
import subprocess
import sys

import pytest
from support.projects import Project, run_git

from manybuild.diagnose import git_lfs, submodules
from manybuild.doctor import resource_checks
from manybuild.project import locate, snapshot

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def scan_project(project):
    return snapshot.scan_sources(locate.locate_project(str(project.directory)), [])


def get_submodule_finding(project):
    return submodules.create_submodule_finding(
        submodules.find_submodule_problems(project_sources := scan_project(project)),
        project_sources,
    )


def get_preflight_finding(project):
    variant = project.build_single_variant(status=1)
    assert "step toolchain" not in variant.log
    return variant["findings"][0]


@pytest.fixture
def project_with_submodules(project, tmp_path):
    inner = Project(tmp_path / "inner").write_files({"inner.h": ""}).commit_all()
    library = Project(tmp_path / "library").write_files({"library.h": ""}).commit_all()
    run_git(library.directory, "submodule", "add", inner.directory, "inner")
    library.commit_all()
    run_git(
        project.write_config().commit_all().directory,
        "submodule",
        "add",
        library.directory,
        "deps/a lib",
    )
    run_git(project.directory, "submodule", "update", "--init", "--recursive")
    return project.commit_all()


def test_missing_submodule_reported_unless_disabled(project_with_submodules):
    assert get_submodule_finding(project_with_submodules) is None
    run_git(project_with_submodules.directory, "submodule", "deinit", "--force", "--all")
    finding = get_preflight_finding(
        project_with_submodules.write_setuptools_project(extension='include_dirs=["deps/a lib"]')
    )
    assert finding["evidence"] == (
        "the submodule deps/a lib is not checked out, and setup.py:3 uses it"
    )
    assert "git submodule update --init --recursive" in finding["fix"]
    run_git(project_with_submodules.directory, "config", "submodule.deps/a lib.update", "none")
    assert get_submodule_finding(project_with_submodules) is None


def add_missing_submodules(project, *paths):
    """Register `paths` as submodules that are not checked out, as in a non-recursive clone."""
    project.commit_all()
    for path in paths:
        (project.directory / path).mkdir(parents=True)
        run_git(project.directory, "config", "-f", ".gitmodules", f"submodule.{path}.path", path)
        run_git(
            project.directory, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},{path}"
        )
    return project


@pytest.mark.parametrize(
    ("is_fatal", "backend", "files"),
    [
        (True, "cmake", {"CMakeLists.txt": "add_subdirectory(deps/fmt)"}),
        (True, "cmake", {"CMakeLists.txt": "include_directories(${ROOT}/deps/fmt/include)"}),
        (True, "cmake", {"CMakeLists.txt": "if(A)\nendif()\nadd_subdirectory(deps)",
                         "deps/CMakeLists.txt": "add_subdirectory(fmt)"}),
        (True, "pep517", {"setup.py": 'setup(\n  dirs=[root / "deps" / "fmt"])'}),
        (True, "pep517", {"deps/__init__.py": ""}),
        (False, "cmake", {"CMakeLists.txt": "if(ROCM)\nadd_subdirectory(deps/fmt)\nendif()"}),
        (False, "cmake", {"CMakeLists.txt": "# add_subdirectory(deps/fmt)\ninclude(deps/fmt2)"}),
        (False, "cmake", {"CMakeLists.txt": "if(TESTS)\n  add_subdirectory(deps)\nendif()",
                          "deps/CMakeLists.txt": "add_subdirectory(fmt)"}),
        (False, "pep517", {"setup.py": 'if ROCM:\n    dirs = ["deps/fmt"]\nsetup()'}),
        (False, "pep517", {"setup.py": 'find_packages(exclude=["deps/fmt"])'}),
        (False, "pep517", {"setup.py": 'run(["git", "submodule", "update", "deps/fmt"])'}),
        (False, "pep517", {"setup.py": "setup()", "CMakeLists.txt": "add_subdirectory(deps/fmt)"}),
    ],
)  # fmt: skip
def test_missing_submodule_fatal_only_if_used_unconditionally(project, is_fatal, backend, files):
    project_sources = scan_project(add_missing_submodules(project.write_files(files), "deps/fmt"))
    (problem,) = submodules.find_submodule_problems(project_sources)
    assert bool(submodules.select_fatal_problems([problem], project_sources, backend)) == is_fatal


def test_missing_submodule_fails_only_dependent_variant(project_with_toolchains):
    source = "#if KIND == 2\n#include <kernels/a.h>\n#endif\nint answer(void) { return 1; }\n"
    config = 'matrix.kind = ["1", "2"]\nbuild.env.CPPFLAGS = "-DKIND={kind}"'
    add_missing_submodules(
        project_with_toolchains.write_setuptools_project(source).write_config(config),
        "docs/theme",
        "gpu/kernels",
    )
    built_variant, failed_variant = project_with_toolchains.run_build(status=1).values()
    assert built_variant.answer == 1
    assert "docs/theme is not checked out" in built_variant["findings"][0]["evidence"]
    (finding,) = failed_variant["findings"]
    assert finding["cause"] == "submodule-missing"
    assert finding["evidence"].endswith("\nthe submodule gpu/kernels is not checked out")
    assert "docs/theme" not in finding["evidence"]


def test_nested_submodule_at_wrong_commit(project_with_submodules):
    run_git(
        project_with_submodules.directory / "deps/a lib/inner",
        "commit",
        "--allow-empty",
        "--message=more",
    )
    assert get_submodule_finding(project_with_submodules).evidence.startswith(
        "the submodule deps/a lib/inner is at "
    )
    run_git(project_with_submodules.directory / "deps/a lib", "add", "inner")
    assert get_submodule_finding(project_with_submodules) is None


def test_empty_submodule_reported_for_zip_but_not_sdist(project):
    project.write_files({".gitmodules": '[submodule "a"]\n\tpath = deps/a\n'})
    assert get_submodule_finding(project) is None
    (project.directory / "deps/a").mkdir(parents=True)
    assert "git clone --recursive" in get_submodule_finding(project).fix


def test_lfs_pointers_reported_unless_non_build_or_excluded(project):
    project.write_files(
        {"tests/data.bin": LFS_POINTER, "logo.png": LFS_POINTER}
    ).write_config().commit_all()
    assert git_lfs.check_lfs_pointers(scan_project(project)) is None
    finding = get_preflight_finding(project.write_files({"kernels/table.cu": LFS_POINTER}))
    assert (finding["cause"], finding["evidence"].split()[0]) == ("lfs-pointer", "kernels/table.cu")
    run_git(project.directory, "config", "lfs.fetchexclude", "kernels")
    assert git_lfs.check_lfs_pointers(scan_project(project)) is None


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('build.defines.CMAKE_CUDA_ARCHITECTURES = "60;80-real"', "cuda-arch-unsupported"),
        ('build.env.CUDAFLAGS = "-gencode arch=compute_52,code=sm_52"', "cuda-arch-unsupported"),
        ('build.args = ["-DCMAKE_CUDA_STANDARD=26"]', "cxx-standard"),
    ],
)
def test_unsupported_nvcc_option_in_tool_settings(project, setting, cause):
    finding = get_preflight_finding(
        project.write_cmake_project({}).write_config(f'matrix.accel = ["cuda-13.0"]\n{setting}')
    )
    assert finding["cause"] == cause
    assert finding["evidence"].startswith(setting.partition(" ")[0])


def test_insufficient_disk_space(project, tmp_path):
    mount_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m small "$0" && "$@"']
    mount_command.append(tmp_path / "cache")
    mount_command[-1].mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount_command, "true"]).returncode:
        pytest.skip("cannot mount a small disk here")
    build_command = [sys.executable, "-m", "manybuild", "build", project.write_config().directory]
    result = subprocess.run([*mount_command, *build_command], capture_output=True, text=True)
    assert "cause: disk-full" in result.stderr
    assert "has 8 MiB free" in result.stderr


def test_torch_raises_minimum_memory():
    assert resource_checks.check_memory(512 * resource_checks.MIB, uses_torch=False) is None
    assert (
        resource_checks.check_memory(512 * resource_checks.MIB, uses_torch=True).cause
        == "out-of-memory"
    )
