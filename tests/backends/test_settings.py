"""Individual settings that are passed to the compiler, with any backend."""

import pytest
from support import conda_tools


@pytest.mark.parametrize(
    ("setting", "condition"),
    [
        ('build.type = "debug"', "!defined(__OPTIMIZE__) && !defined(NDEBUG)"),
        ('build.cpu = "x86-64-v2"', "defined(__SSE4_2__) && !defined(__AVX__)"),
    ],
)
def test_setting_changes_compiler_macros(project_with_toolchains, setting, condition):
    source = f"int answer(void) {{\n#if {condition}\nreturn 1;\n#endif\nreturn 0; }}\n"
    project = project_with_toolchains.write_setuptools_project(source).write_config(setting)
    assert project.build_single_variant().answer == 1


def test_warnings_as_errors_enabled_and_disabled(project_with_toolchains):
    source = "int answer(void) { int idle; return 1; }\n"
    project_with_toolchains.write_setuptools_project(source).write_config(
        "build.warnings-as-errors = true"
    )
    assert "-Werror=unused-variable" in project_with_toolchains.build_single_variant(status=1).log
    project_with_toolchains.write_setuptools_project(
        source, extension='extra_compile_args=["-Werror"]'
    )
    project_with_toolchains.write_config("build.warnings-as-errors = false")
    assert project_with_toolchains.build_single_variant().answer == 1


DATA_RACE_SOURCE = """
#include <pthread.h>
static volatile int count;
static void *increment(void *none) { for (int i = 0; i < 100000; i++) count++; return 0; }
int answer(void) {
  pthread_t thread; pthread_create(&thread, 0, increment, 0); increment(0); pthread_join(thread, 0);
  return 1;
}
"""
SHIFT_OVERFLOW_SOURCE = "volatile int shift = 40;\nint answer(void) { return 1 << shift; }\n"


@pytest.mark.parametrize(
    ("compiler", "sanitizer", "source", "expected_report"),
    [
        ("gcc-14", "thread", DATA_RACE_SOURCE, "data race"),
        ("gcc-14", "undefined", SHIFT_OVERFLOW_SOURCE, "shift exponent 40"),
        ("clang-19", "undefined", SHIFT_OVERFLOW_SOURCE, "shift exponent 40"),
    ],
    ids=["thread", "undefined", "undefined with clang"],
)
def test_sanitizer_report_fails_variant(
    project_with_toolchains, compiler, sanitizer, source, expected_report
):
    settings = f'build.sanitizer = "{sanitizer}"\ntoolchain.compiler = "{compiler}"'
    project = project_with_toolchains.write_setuptools_project(source).write_config(settings)
    assert expected_report in project.build_single_variant(status=1).log


def test_toolchain_file_gives_linux_tag_and_skips_tests(project_with_toolchains):
    cross_prefix = conda_tools.install_conda_packages(
        "gcc_impl_linux-aarch64 14.*", "sysroot_linux-aarch64 2.28.*"
    )
    toolchain_file_text = f"""
        set(CMAKE_SYSTEM_NAME Linux)
        set(CMAKE_SYSTEM_PROCESSOR aarch64)
        set(CMAKE_C_COMPILER {cross_prefix}/bin/aarch64-conda-linux-gnu-gcc)
        set(CMAKE_C_FLAGS_INIT -DBOARD=${{BOARD}})
    """
    source = "#if BOARD != 7\n#error\n#endif\nint answer(void) { return BOARD; }\n"
    project_with_toolchains.write_cmake_project(
        {"core.c": source, "board.cmake": toolchain_file_text}, languages="C"
    ).write_config("""
        matrix.arch = ["aarch64"]
        matrix.target = ["board"]
        [[rule]]
        when = { target = "board" }
        toolchain.cmake-file = "board.cmake"
        build.defines.BOARD = 7
    """)
    variant = project_with_toolchains.build_single_variant()
    assert variant.wheel.name == "tiny-1.0+board-cp312-cp312-linux_aarch64.whl"
    results = {test["name"]: test["result"] for test in variant.manifest["tests"]}
    assert results["test.command"] == "not run"
