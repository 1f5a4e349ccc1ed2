"""A variant is up to date only while the files outside the checkout that it used are unchanged."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support.faults import SYSTEM_TOOLCHAIN_SETTING
from support.local_wheels import write_wheel
from support.planning import plan_recipes

import manybuild
from manybuild.toolchain.external_files import find_paths
from manybuild.toolchain.external_paths import list_declared_paths

MAIN_SOURCE = """
    #include <stdio.h>
    int main(void) { printf("answer=%d\\n", VALUE); }
"""
SCRIPT_CONFIG = """
    package = { name = "tiny", version = "1" }
    build.command = 'mkdir "$MANYBUILD_PREFIX/bin"; sh -e build.sh "$MANYBUILD_PREFIX/bin/tiny"'
    test.command = "tiny"
"""


@pytest.fixture
def external_directory(project_with_toolchains, tmp_path):
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    (directory := tmp_path / "external").mkdir()
    return directory


def assert_rebuilds_on_change(project, write_value):
    for value in (1, 2):
        write_value(value)
        variant = project.build_single_variant()
        assert (variant["status"], variant.answer) == ("built", value)
    assert project.build_single_variant()["status"] == "up-to-date"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-I/a/include -L/a/lib", ["/a/include", "/a/lib"]),
        ("-Wl,-rpath,/a:/b", ["/a", "/b"]),
        ("-DFILES=/a;/b", ["/a", "/b"]),
        ("patch -p1 </a.patch && . '/b'", ["/a.patch", "/b"]),
        ("dep @ file:///a%2Bb.whl#sha256=0", ["/a+b.whl"]),
        ('sed s/a/b/ "$HOME/c" https://example.org/d >> /log', []),
    ],
)
def test_find_paths(text, expected):
    assert list(find_paths(text)) == expected


@pytest.mark.parametrize(
    "command",
    ["$CC -c main.c && $CC main.o", "$CC -c main.c -fstack-usage && $CC main.o", "$CC main.c"],
)
def test_rebuild_after_external_header_change(project_with_toolchains, external_directory, command):
    project = project_with_toolchains
    header = external_directory / "value.h"
    files = {"main.c": f'#include "{header}"\n{MAIN_SOURCE}', "build.sh": f'{command} -o "$1"'}
    project.write_files(files | {"manybuild.toml": SCRIPT_CONFIG})
    assert_rebuilds_on_change(project, lambda value: header.write_text(f"#define VALUE {value}"))
    project.write_files(
        {"README": "A rebuild with cache hits records the header too."}
    ).build_single_variant()
    header.write_text("#define VALUE 3")
    assert project.build_single_variant().answer == 3


def test_find_paths_with_spaces(tmp_path):
    (path := tmp_path / "two words").touch()
    assert list(find_paths(f"cat {path} other")) == [str(path)]


def test_file_included_by_external_cache_file(project_with_toolchains, external_directory):
    cache_file, included_file = external_directory / "cache.cmake", external_directory / "value"
    cache_file.write_text("include(${CMAKE_CURRENT_LIST_DIR}/value)")
    cmake_lists = """
        cmake_minimum_required(VERSION 3.26)
        project(tiny VERSION 1 LANGUAGES C)
        add_executable(tiny main.c)
        target_compile_definitions(tiny PRIVATE VALUE=${VALUE})
        install(TARGETS tiny)
    """
    config = f'build.cache-files = ["{cache_file}"]\ntest.command = "tiny"'
    project_with_toolchains.write_files(
        {"CMakeLists.txt": cmake_lists, "main.c": MAIN_SOURCE, "manybuild.toml": config}
    )
    assert_rebuilds_on_change(
        project_with_toolchains,
        lambda value: included_file.write_text(f'set(VALUE {value} CACHE STRING "")'),
    )


def test_directory_named_by_setting(project_with_toolchains, external_directory):
    config = SCRIPT_CONFIG + f'build.env.DATA = "{external_directory}"'
    script = '$CC -DVALUE=$(cat "$DATA/value") main.c -o "$1"'
    project_with_toolchains.write_files(
        {"main.c": MAIN_SOURCE, "build.sh": script, "manybuild.toml": config}
    )
    path = external_directory / "value"
    assert_rebuilds_on_change(project_with_toolchains, lambda value: path.write_text(str(value)))


def test_requirement_replaced_under_same_version(project_with_toolchains, external_directory):
    def write_requirement(value):
        return write_wheel(external_directory, "dep", {"dep.py": f"print({value})"})

    config = SCRIPT_CONFIG + f'build.requires = ["{write_requirement(0)}"]'
    script = '$CC -DVALUE=$(python -m dep) main.c -o "$1"'
    project_with_toolchains.write_files(
        {"main.c": MAIN_SOURCE, "build.sh": script, "manybuild.toml": config}
    )
    assert_rebuilds_on_change(project_with_toolchains, write_requirement)


def test_library_linked_by_system_build(project_with_toolchains, external_directory):
    def write_library(value):
        (external_directory / "value.c").write_text(f"int get_value(void) {{ return {value}; }}")
        command = "gcc -c -fPIC value.c && ar rcs libvalue.a value.o"
        subprocess.run(command, shell=True, cwd=external_directory, check=True)

    files = {
        "main.c": "int get_value(void);\n#define VALUE get_value()" + MAIN_SOURCE,
        "build.sh": f'$CC main.c -L{external_directory} -lvalue -o "$1"',
        "manybuild.toml": SCRIPT_CONFIG + SYSTEM_TOOLCHAIN_SETTING,
    }
    assert_rebuilds_on_change(project_with_toolchains.write_files(files), write_library)


def test_system_build_depends_on_default_search_directories():
    (recipe,) = plan_recipes(SYSTEM_TOOLCHAIN_SETTING, build_systems=("cmake",)).values()
    libc = subprocess.check_output(["gcc", "-print-file-name=libc.so"], text=True).strip()
    assert {str(Path(libc).resolve().parent), "/usr/include"} <= list_declared_paths(recipe)


def test_rebuild_after_manybuild_code_change(project_with_toolchains, external_directory):
    project = project_with_toolchains
    script = '$CC -DVALUE=1 main.c -o "$1"'
    project.write_files(
        {"main.c": MAIN_SOURCE, "build.sh": script, "manybuild.toml": SCRIPT_CONFIG}
    )
    project.build_single_variant()
    package = shutil.copytree(Path(manybuild.__file__).parent, external_directory / "manybuild")
    env = {"PYTHONPATH": str(external_directory)}
    assert project.build_single_variant(env=env)["status"] == "up-to-date"
    with (package / "package/archive.py").open("a") as module:
        module.write("# Another commit.\n")
    assert project.build_single_variant(env=env)["status"] == "built"
