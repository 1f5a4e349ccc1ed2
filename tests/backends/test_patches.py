"""The setuptools and Cython patches: when they apply, and when the build runs unpatched.

The requirements are unpinned, so these tests fail when the latest release is no longer patched.
"""

import pytest
from support.projects import MODULE_SOURCE

SETUP_SCRIPT = """
    import sys
    from Cython.Compiler import Main
    from setuptools import Extension, setup

    def report_subprocess(event, arguments):
        if event == "subprocess.Popen" and "core.c" in arguments[1]:
            print("started a compiler wrapper")

    sys.addaudithook(report_subprocess)
    extensions = [
        Extension(name, ["module.c", "core.c"], define_macros=[("PyInit_tiny", f"PyInit_{name}")])
        for name in ("tiny", "second")
    ]
    distribution = setup(name="tiny", version="1.0", py_modules=[], ext_modules=extensions)
    if "bdist_wheel" in sys.argv:
        print(f"compression={distribution.get_command_obj('bdist_wheel').compression}")
    print(f"run_pipeline={Main.run_pipeline.__module__}")
"""
FILES = {
    "pyproject.toml": 'build-system.requires = ["setuptools", "Cython"]',
    "setup.py": SETUP_SCRIPT,
    "module.c": MODULE_SOURCE,
    "core.c": "int answer(void) { return 42; }\n",
    "future/sitecustomize.py": """
        import setuptools, Cython
        setuptools.__version__ = Cython.__version__ = "999.0"
    """,
}


@pytest.mark.parametrize(
    ("setting", "is_patched", "unknown_packages"),
    [
        ("", True, []),
        ("build.patch-setuptools = false", False, []),
        ('build.env.PYTHONPATH = "future"', False, ["setuptools", "Cython"]),
    ],
    ids=["latest releases", "disabled", "unknown versions"],
)
def test_patches_apply_only_if_enabled_and_version_is_known(
    project_with_toolchains, setting, is_patched, unknown_packages
):
    project = project_with_toolchains.write_files(FILES).write_config(setting)
    variant = project.build_single_variant()
    log = variant.log
    assert variant.answer == 42
    applied_patches = {
        "parallel compilation": log.index("building 'second'") < log.index(" -shared "),
        "wrapper bypass": "started a compiler wrapper" not in log,
        "no compression": "compression=stored" in log,
        "Cython cache": "run_pipeline=Cython.Compiler.Main" not in log,
    }
    assert applied_patches == dict.fromkeys(applied_patches, is_patched)
    reported_packages = [
        name for name in ("setuptools", "Cython") if f"{name} 999.0 runs unpatched" in log
    ]
    assert reported_packages == unknown_packages
