import json

import pytest
from support.planning import plan_config, plan_recipes

from manybuild.errors import UsageError

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.26)
project(Tiny VERSION 2.1 LANGUAGES C)
option(MORE "" OFF)
add_executable(tiny main.c)
target_include_directories(tiny PRIVATE first second)
target_compile_definitions(tiny PRIVATE EXTRA=0${FROM_PRESET}+0${FROM_FILE}+$<BOOL:${MORE}>)
install(TARGETS tiny)
"""
MAIN_SOURCE = r"""
#include <stdio.h>
#include <value.h>
int main() { printf("answer=%d\n", VALUE + EXTRA); }
"""


def test_non_python_project_has_no_python_axis():
    recipes_by_id = plan_recipes('matrix.accel = ["cpu", "cuda-12.8"]', build_systems=("cmake",))
    assert [(variant_id, r.python, r.build.backend) for variant_id, r in recipes_by_id.items()] == [
        ("cpu", None, "cmake"),
        ("cu128", None, "cmake"),
    ]
    mixed_config = (
        'matrix.kind = ["py", "lib"]\nrule = [{ when.kind = "lib", build.backend = "cmake" }]'
    )
    recipes_by_id = plan_recipes(
        mixed_config, build_systems=("pep517", "cmake"), requires_python="==3.12.*"
    )
    assert list(recipes_by_id) == ["cp312-py", "lib"]


@pytest.mark.parametrize(
    ("system", "text", "message"),
    [
        ("cmake", 'build.config-settings.a = "b"', "is not supported by the cmake backend"),
        ("cmake", 'build.backend = "bazel"', "no files for bazel"),
        ("bazel", "", "requires build.targets"),
        ("bazel", 'build.targets = ["//:a"]', "declares no version"),
        ("pep517", 'build.preset = "a"', "is not supported by the pep517 backend"),
        ("pep517", 'build.backend = "script"', "requires build.command"),
    ],
)
def test_setting_unsupported_by_backend_is_rejected(system, text, message):
    with pytest.raises(UsageError, match=message):
        plan_config(text, build_systems=(system,))


def test_presets_and_cache_files_apply_but_not_shell_edits(project_with_toolchains):
    preset = {"name": "custom", "binaryDir": "elsewhere", "cacheVariables": {"FROM_PRESET": "2"}}
    config = 'build = { preset = "custom", cache-files = ["seed.cmake"] }\ntest.command = "tiny"\n'
    project_with_toolchains.write_files(
        {
            "CMakeLists.txt": CMAKE_LISTS,
            "CMakePresets.json": json.dumps({"version": 3, "configurePresets": [preset]}),
            "seed.cmake": 'set(FROM_FILE 4 CACHE STRING "")',
            "main.c": MAIN_SOURCE,
            "second/value.h": "#define VALUE 10\n",
            "manybuild.toml": config,
        }
    )

    configured_variant = project_with_toolchains.build_single_variant("--configure-only")
    assert (configured_variant["status"], configured_variant["artifacts"]) == ("configured", [])
    assert "main.c" not in configured_variant.log
    result = project_with_toolchains.run_command(
        "shell", "-c", "cmake -B ../build -DMORE=ON && ninja -C ../build"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    variant = project_with_toolchains.build_single_variant()
    assert variant.answer == 16
    assert variant.get_artifact(".gz").name.startswith("Tiny-2.1-")


def test_cache_variables_and_probes_track_input_files(project_with_toolchains):
    cmake_lists = """
        cmake_minimum_required(VERSION 3.26)
        file(STRINGS VERSION version)
        set(TINY_VERSION ${version} CACHE STRING "")
        project(Tiny VERSION ${TINY_VERSION} LANGUAGES C)
        include(CheckSymbolExists)
        check_symbol_exists(FEATURE ${CMAKE_SOURCE_DIR}/value.h HAVE_FEATURE)
        add_executable(tiny main.c)
        target_include_directories(tiny PRIVATE .)
        target_compile_definitions(tiny PRIVATE EXTRA=$<BOOL:${HAVE_FEATURE}>)
        install(TARGETS tiny)
    """
    files = {
        "CMakeLists.txt": cmake_lists,
        "main.c": MAIN_SOURCE,
        "manybuild.toml": 'test.command = "tiny"',
    }
    project_with_toolchains.write_files(files | {"VERSION": "1.0", "value.h": "#define VALUE 10\n"})
    assert project_with_toolchains.build_single_variant().answer == 10
    project_with_toolchains.write_files(
        {"VERSION": "2.0", "value.h": "#define VALUE 10\n#define FEATURE\n"}
    )
    variant = project_with_toolchains.build_single_variant()
    assert variant.answer == 11
    assert variant.get_artifact(".gz").name.startswith("Tiny-2.0-")
