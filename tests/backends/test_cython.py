"""Cython's generated C code is reused only if none of its inputs changed."""

import pytest

SETUP_SCRIPT = """
    from Cython.Build import cythonize
    from Cython.Compiler import Options
    from setuptools import Extension, setup
    import os
    Options.docstrings = "BARE" not in os.environ
    extension = Extension("tiny", ["tiny.pyx", "core.c"], include_dirs=["."])
    modules = cythonize([extension], include_path=["first", "second"], language_level=3)
    setup(name="tiny", version="1.0", packages=[], ext_modules=modules)
"""
PYX_TEMPLATE = """
    cimport values
    include "%s"
    cdef extern int core()
    cdef public int shown = 1
    def answer():
        "Its docstring counts."
        return core() + values.VALUE + MORE + (1000 if answer.__doc__ else 0)
        print("never")
"""
# Cython writes this header beside the C.
CORE_TEMPLATE = '#include <Python.h>\n#include "tiny.h"\nint core(void) { return shown * %d; }\n'
PXD_TEMPLATE = "cdef enum:\n    VALUE = %d\n"


@pytest.fixture(autouse=True)
def _isolate_object_cache(tmp_path, monkeypatch):
    """A concurrent test that modifies an environment evicts the shared cache's Cython entries."""
    monkeypatch.setenv("MANYBUILD_OBJECT_CACHE", str(tmp_path / "object-cache"))


def write_cython_project(project, cython_requirement, include_name="more.pxi"):
    files = {
        "pyproject.toml": f'build-system.requires = ["setuptools", "{cython_requirement}"]',
        "setup.py": SETUP_SCRIPT,
        "module.c": "",
        "tiny.pyx": PYX_TEMPLATE % include_name,
        "core.c": CORE_TEMPLATE % 1,
        "second/values.pxd": PXD_TEMPLATE % 10,
        include_name: "MORE = 100\n",
    }
    return project.write_files(files).write_config()


def build_with_edits(project, files):
    variant = project.write_files(files).build_single_variant()
    assert "Unreachable code" in variant.log
    return variant.answer, "reused Cython's cached output for tiny.pyx" in variant.log


@pytest.mark.parametrize("cython_requirement", ["Cython", "Cython<3"])
def test_cache_miss_only_after_cython_input_change(project_with_toolchains, cython_requirement):
    project = write_cython_project(project_with_toolchains, cython_requirement)
    assert build_with_edits(project, {}) == (1111, False)
    assert build_with_edits(project, {"core.c": CORE_TEMPLATE % 2}) == (1112, True)
    assert build_with_edits(project, {"first/values.pxd": PXD_TEMPLATE % 20}) == (1122, False)
    assert build_with_edits(project.write_config('build.env.BARE = "1"'), {}) == (122, False)


def test_cache_miss_after_include_with_any_suffix_changes(project_with_toolchains):
    project = write_cython_project(project_with_toolchains, "Cython", "more.txt")
    assert build_with_edits(project, {}) == (1111, False)
    assert build_with_edits(project, {"more.txt": "MORE = 200\n"}) == (1211, False)


def test_cache_miss_after_installed_pxd_change(project_with_toolchains):
    project = write_cython_project(project_with_toolchains, "Cython")
    project.write_files({"more.pxi": "from libc.limits cimport CHAR_BIT as MORE\n"})
    assert build_with_edits(project, {}) == (1019, False)
    command = "echo 'cdef enum: CHAR_BIT = 100' > $(find ../private -name limits.pxd | grep libc/)"
    project.write_config(f'build.before = "{command}"')
    assert build_with_edits(project, {}) == (1111, False)
