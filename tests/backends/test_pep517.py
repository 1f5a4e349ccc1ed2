import json

import pytest
from support.projects import MODULE_SOURCE

ANSWER_SOURCE = "int answer(void) { return VALUE; }\n"


def test_defines_and_args_passed_to_scikit_build_core(project_with_toolchains):
    extra_cmake = "target_compile_definitions(tiny PRIVATE VALUE=${A}+${B}+$<BOOL:${C}>)"
    project_with_toolchains.write_cmake_project(
        {"core.c": ANSWER_SOURCE}, languages="C", extra_cmake=extra_cmake
    ).write_config("""
        build.defines = { A = 30, C = true }
        build.args = ["-DB=400"]
    """)
    assert project_with_toolchains.build_single_variant().answer == 431


@pytest.mark.parametrize("arch", ["x86_64", pytest.param("aarch64", marks=pytest.mark.slow)])
def test_defines_and_args_passed_to_meson(project_with_toolchains, arch):
    files = {
        "pyproject.toml": """
            build-system = { requires = ["meson-python"], build-backend = "mesonpy" }
            project = { name = "tiny", version = "1.0" }
        """,
        "meson.options": "option('a', type: 'integer')\noption('b', type: 'integer')",
        "meson.build": """
            project('tiny', 'c')
            value = '-DVALUE=@0@'.format(get_option('a') + get_option('b'))
            python = import('python').find_installation(pure: false)
            python.extension_module('tiny', 'module.c', 'core.c', c_args: value, install: true)
        """,
    }
    project_with_toolchains.write_files(
        files | {"module.c": MODULE_SOURCE, "core.c": ANSWER_SOURCE}
    )
    settings = f'matrix.arch = ["{arch}"]\nbuild = {{ defines.a = 1, args = ["-Db=20"] }}'
    project_with_toolchains.write_config(settings, python=["3.12", "3.13"])
    variants = project_with_toolchains.run_build().values()
    assert [variant.answer for variant in variants] == [21, 21]
    assert sum("manybuild: compiled ../src/core.c" in variant.log for variant in variants) == 1


def test_defines_passed_to_cmake_in_setup_py_or_rejected(project_with_toolchains):
    text = 'a "b" ${c} ]=] ;d'
    cmake_lists = """
        cmake_minimum_required(VERSION 3.26)
        project(tiny NONE)
        string(LENGTH "${TEXT}" length)
        file(WRITE ${CMAKE_SOURCE_DIR}/core.c "int answer(void) { return ${length}; }")
    """
    project_with_toolchains.write_setuptools_project().write_files({"CMakeLists.txt": cmake_lists})
    project_with_toolchains.write_config(
        f"build.defines.TEXT = {json.dumps(text.replace('{', '{{'))}"
    )
    assert (
        project_with_toolchains.build_single_variant(status=1)["findings"][0]["cause"]
        == "setting-ignored"
    )

    script = (project_with_toolchains.directory / "setup.py").read_text()
    # No generator is imposed.
    cmake_call = "import os; assert not os.system('cmake -B b && make -C b')"
    project_with_toolchains.write_files({"setup.py": cmake_call + script})
    assert project_with_toolchains.build_single_variant().answer == len(text)


def test_build_env_is_allowlisted_and_secrets_redacted(project_with_toolchains):
    project_with_toolchains.write_setuptools_project().write_config("""
        matrix.blas = ["open"]
        build = { pass-env = ["SHOWN"], secrets = ["TOKEN"], before = "env; ! command -v nvcc" }
    """)
    env = {"SHOWN": "yes", "TOKEN": "hunter2", "PRIVATE": "x", "CFLAGS": "-no-such-flag"}
    variant = project_with_toolchains.build_single_variant(env=env)
    for line in ("SHOWN=yes", "TOKEN=***", "MANYBUILD_AXIS_BLAS=open"):
        assert f"\n{line}\n" in variant.log
    assert "PRIVATE" not in variant.log
    assert "hunter2" not in variant.log + json.dumps(variant.manifest)
    assert (
        project_with_toolchains.build_single_variant(env=env | {"TOKEN": "other"})["status"]
        == "up-to-date"
    )
    assert (
        project_with_toolchains.build_single_variant(env=env | {"SHOWN": "no"})["status"] == "built"
    )


def test_cpu_variant_finds_no_cuda_or_host_libraries(project_with_toolchains):
    extra_cmake = """
        include(CheckLanguage)
        check_language(CUDA)
        find_package(CUDAToolkit)
        find_library(LIBC c)
        if(CMAKE_CUDA_COMPILER OR CUDAToolkit_FOUND OR NOT LIBC MATCHES sysroot)
          message(FATAL_ERROR "found ${CMAKE_CUDA_COMPILER} ${LIBC}")
        endif()
    """
    project_with_toolchains.write_cmake_project(
        {"core.c": "int answer(void) { return 1; }"}, languages="C", extra_cmake=extra_cmake
    )
    assert project_with_toolchains.write_config().build_single_variant().answer == 1


def test_stale_build_output_is_not_packaged(project_with_toolchains):
    stale_path = "build/lib.linux-x86_64-cpython-312/tiny.cpython-312-x86_64-linux-gnu.so"
    project = project_with_toolchains.write_setuptools_project().write_config()
    assert project.write_files({stale_path: "stale"}).build_single_variant().answer == 42


def test_extensions_compile_in_parallel_and_link_in_order(project_with_toolchains):
    script = """
        from setuptools import Extension, setup
        SUFFIX = __import__("sysconfig").get_config_var("EXT_SUFFIX")
        def create_extension(name, value, **options):
            macros = [("VALUE", value), ("PyInit_tiny", f"PyInit_{name}")]
            return Extension(name, ["module.c", "core.c"], define_macros=macros, **options)
        # The second link reads the output of the first.
        after = "-Wl,--as-needed,build/lib.linux-x86_64-cpython-312/one" + SUFFIX
        modules = [
            create_extension("one", "1"),
            create_extension("broken", "undeclared", optional=True),
            create_extension("two", "2", extra_link_args=[after]),
        ]
        setup(name="tiny", version="1.0", py_modules=[], ext_modules=modules)
    """
    project_with_toolchains.write_files(
        {"setup.py": script, "module.c": MODULE_SOURCE, "core.c": ANSWER_SOURCE}
    )
    test_code = "import one, two; print(f'answer={one.answer()}{two.answer()}')"
    variant = project_with_toolchains.write_config(
        f"test.command = '''python -c \"{test_code}\"'''"
    ).build_single_variant()
    assert variant.answer == 12
    assert variant.log.index("building 'two'") < variant.log.index(" -shared ")
    assert not any("broken" in name for name in variant.read_wheel_members())
