"""The diagnostics of a failed build."""

import re


def test_identical_failures_grouped_with_checkout_diagnosis(project_with_toolchains):
    source = '#if KIND == 2\n#include "generated.h"\n#endif\nint answer(void) { return 1; }\n'
    project_with_toolchains.write_setuptools_project(source).write_files(
        {".gitignore": "generated.h\ndist", "generated.h": ""}
    )
    config = 'matrix.kind = ["1", "2"]\nbuild.env.CPPFLAGS = "-DKIND={kind}"'
    result = (
        project_with_toolchains.write_config(config, python=["3.12", "3.13"])
        .commit_all()
        .run_command("build")
    )
    assert "error: cp312-2, cp313-2 (all and only kind 2)" in result.stderr
    assert result.stderr.count("cause: ") == 1
    assert "git add --force generated.h" in result.stderr


def test_killed_compiler_reports_memory_usage(project_with_toolchains):
    # gcc takes its assembler from COMPILER_PATH, and this one is always killed.
    project_with_toolchains.write_setuptools_project().write_files(
        {"tools/as": "#!/bin/sh\nkill -9 $$\n"}
    )
    (project_with_toolchains.directory / "tools/as").chmod(0o755)
    variant = project_with_toolchains.write_config(
        'build.env.COMPILER_PATH = "tools"'
    ).build_single_variant(status=1)
    (finding,) = variant["findings"]
    assert re.search(r"largest process used [\d,]+ MiB, and", finding["evidence"])
    assert "with no concurrent jobs" in finding["fix"]


def test_shell_has_build_env_after_setup_py_crash(project_with_toolchains):
    project = project_with_toolchains.write_files({"setup.py": "import nothere"}).write_config(
        'build.env.CONFIGURED = "{python}"'
    )
    variant = project.build_single_variant(status=1)
    assert 'build.requires = ["nothere"]' in variant["findings"][0]["fix"]
    log = variant.log
    result = project.run_command(
        "shell", "-c", 'echo "$CONFIGURED $INHERITED"; exit 7', env={"INHERITED": "leaked"}
    )
    assert (result.returncode, result.stdout) == (7, "3.12 \n")
    assert variant.log == log
