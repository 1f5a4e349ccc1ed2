"""Builds that modify their requirements, toolchain or test environment."""

import shutil
import tarfile

from support.faults import SYSTEM_TOOLCHAIN_SETTING, write_library_project
from support.local_wheels import write_wheel

from manybuild.cache.inventory import LARGE_FILE_BYTES

DEPENDENCY_FILES = {
    "dep/__init__.py": "import os\ndef main(): print(os.path.dirname(__file__))\n",
    "dep/renamed.h": "original\n",
    "dep/in_place.h": "original\n",
    "dep/same_mtime.h": "original\n",
    "dep/deleted.h": "original\n",
    "dep/large.bin": "original\n" + "\n" * LARGE_FILE_BYTES,
    "dep-1.dist-info/entry_points.txt": "[console_scripts]\ndep-directory = dep:main\n",
}
EDIT_HEADERS_SCRIPT = """
    cd "$(dep-directory)"
    sed -i s/original/modified/ renamed.h
    echo modified > in_place.h
    touch -r same_mtime.h "$TMPDIR/mtime"
    echo modified > same_mtime.h
    touch -r "$TMPDIR/mtime" same_mtime.h
    rm -f deleted.h
    echo added > added.h
"""
ORIGINAL_HEADERS = [
    f"{name}.h:original" for name in ("deleted", "in_place", "renamed", "same_mtime")
]
MODIFIED_HEADERS = [
    "added.h:added",
    *(f"{name}.h:modified" for name in ("in_place", "renamed", "same_mtime")),
]
PRINT_HEADERS_SCRIPT = 'cd "$(dep-directory)"; grep . *.h'


def write_project(project, tmp_path, *, edit, report, edit_in="build"):
    """Write a project whose variant `editor` runs `edit`.

    Both variants then package the output of `report`.
    """
    requirement = write_wheel(tmp_path, "dep", DEPENDENCY_FILES)
    command = f"""
        if [ $MANYBUILD_AXIS_KIND = editor ]; then
            {"sh -e edit.sh" if edit_in == "build" else ":"}
            touch "$MARKS/edited"
        else
            touch "$MARKS/started"
            until [ -e "$MARKS/edited" ]; do sleep 0.02; done
        fi
        mkdir "$MANYBUILD_PREFIX/share"
        sh -e report.sh > "$MANYBUILD_PREFIX/share/report"
    """
    config = f"""
        {SYSTEM_TOOLCHAIN_SETTING}
        matrix.kind = ["editor", "reader"]
        build.requires = ["{requirement}"]
        build.timeout = "5m"
    """
    if edit_in == "before":
        config += 'rule = [{ when.kind = "editor", build.before = "sh -e edit.sh" }]'
    for marker_file in write_library_project(project, command, config).iterdir():
        marker_file.unlink()
    wait_for_reader = f'until [ -e "{tmp_path}/marks/started" ]; do sleep 0.02; done\n'
    project.write_files({"edit.sh": wait_for_reader + edit, "report.sh": report})


def build_reports(project, *arguments):
    """Return each variant's report, and the ids of the variants whose build was repeated."""
    shutil.rmtree(project.directory / "dist", ignore_errors=True)
    reports, variants = {}, project.run_build("-j2", *arguments)
    for variant_id, variant in variants.items():
        with tarfile.open(variant.get_artifact(".tar.gz")) as archive:
            (member,) = (member for member in archive if member.name.endswith("/report"))
            reports[variant_id] = archive.extractfile(member).read().decode().split()
    return reports, {name for name, variant in variants.items() if "private copies" in variant.log}


def test_requirement_edit_affects_only_its_variant(
    project_with_toolchains, private_cache, tmp_path
):
    expected = {"editor": MODIFIED_HEADERS, "reader": ORIGINAL_HEADERS}
    write_project(
        project_with_toolchains,
        tmp_path,
        edit=EDIT_HEADERS_SCRIPT,
        report=PRINT_HEADERS_SCRIPT,
        edit_in="before",
    )
    assert build_reports(project_with_toolchains) == (expected, set())

    result = project_with_toolchains.run_command(
        "shell", "--only", "reader", "-c", EDIT_HEADERS_SCRIPT
    )
    assert result.returncode == 0, result.stderr
    assert build_reports(project_with_toolchains, "--only", "reader") == (
        {"reader": ORIGINAL_HEADERS},
        set(),
    )

    write_project(
        project_with_toolchains, tmp_path, edit=EDIT_HEADERS_SCRIPT, report=PRINT_HEADERS_SCRIPT
    )
    assert build_reports(project_with_toolchains) == (expected, {"editor", "reader"})
    assert build_reports(project_with_toolchains) == (expected, set())

    # The copy for build.before shares large files with uv's cache.
    project_with_toolchains.run_command("clean")
    edit = 'echo modified > "$(dep-directory)/large.bin"'
    report = 'head -1 "$(dep-directory)/large.bin"'
    write_project(project_with_toolchains, tmp_path, edit=edit, report=report, edit_in="before")
    assert build_reports(project_with_toolchains)[0] == {
        "editor": ["modified"],
        "reader": ["original"],
    }


def test_toolchain_edit_does_not_affect_later_builds(
    project_with_toolchains, private_cache, tmp_path
):
    # These files are hard links into the cache of all tests, so none is written in place.
    locate_script = """
        include=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
        tools=$(dirname "$(command -v ninja)")
    """
    edit = f"""{locate_script}
        sed -i 1imodified "$include/patchlevel.h"
        touch "$tools/added"
        rm -f "$tools/ctest"
    """
    report = f"""{locate_script}
        grep modified "$include/patchlevel.h" || true
        ls "$tools" | grep -x -e added -e ctest
    """
    write_project(project_with_toolchains, tmp_path, edit=edit, report=report, edit_in="before")
    (tmp_path / "marks/started").touch()
    expected = {"editor": ["modified", "added"]}
    assert build_reports(project_with_toolchains, "--only", "editor") == (expected, {"editor"})
    assert build_reports(project_with_toolchains, "--only", "reader") == (
        {"reader": ["ctest"]},
        set(),
    )


def test_edit_in_test_environment_is_isolated(project_with_toolchains, tmp_path):
    # uv stores equal files once, so no other test may have this content.
    files = DEPENDENCY_FILES | {"dep/in_place.h": f"original\n{tmp_path}\n"}
    requirement = write_wheel(tmp_path, "dep", files)
    header = '"$(dep-directory)/in_place.h"'
    config = f"test.requires = ['{requirement}']\ntest.command = '%s'"
    project_with_toolchains.write_setuptools_project().write_config(
        config % f"grep original {header}; echo > {header}"
    )
    assert "private copies" in project_with_toolchains.build_single_variant().log
    project_with_toolchains.run_command("clean")
    project_with_toolchains.write_config(config % f"grep original {header}")
    assert "\noriginal\n" in project_with_toolchains.build_single_variant().log


def test_before_edits_survive_dynamic_requirements(project_with_toolchains, tmp_path):
    extra_wheel = write_wheel(tmp_path, "extra", {"extra.py": "VALUE = 40"})
    installed_wheel = write_wheel(tmp_path, "installed", {"installed.py": "VALUE = 2"})
    backend = f"""
        from setuptools.build_meta import build_wheel as build
        def get_requires_for_build_wheel(config_settings=None):
            return ["{extra_wheel}"]
        def build_wheel(*args, **kwargs):
            import extra, installed
            with open("value.h", "w") as header:
                header.write(f"#define VALUE {{extra.VALUE + installed.VALUE}}")
            return build(*args, **kwargs)
    """
    pyproject = """
        [build-system]
        requires = ["setuptools", "pip"]
        build-backend = "backend"
        backend-path = ["."]
    """
    project_with_toolchains.write_setuptools_project(
        '#include "value.h"\nint answer(void) { return VALUE; }\n'
    )
    project_with_toolchains.write_files({"backend.py": backend, "pyproject.toml": pyproject})
    variant = project_with_toolchains.write_config(
        f"build.before = \"pip install '{installed_wheel}'\""
    ).build_single_variant()
    assert (variant.answer, "private copies" in variant.log) == (42, False)
    assert (
        "No module named 'installed'"
        in project_with_toolchains.write_config().build_single_variant(status=1).log
    )
