"""File access of an artifact's tests."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from manybuild.testing import sandbox

READ_FILES_SCRIPT = """
    for name in hidden/secret hidden/visible/file hidden/exposed sibling/file; do
        if cat "$name" > /dev/null 2>&1; then echo "$name"; fi
    done
    yes | head -n 1 > "$1/new"
    cat "$1/new" > /dev/null
    mkdir sibling/a
    mv "$1/new" sibling/a
    cat sibling/a/new
"""


def run_in_sandbox(root, scratch_directory, **env):
    for name in ("hidden/secret", "hidden/visible/file", "hidden/exposed", "sibling/file"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    rules_file = root / "rules"
    sandbox.write_sandbox_rules(
        rules_file, [root / "hidden"], [root / "hidden/visible", root / "hidden/exposed"]
    )
    command = [*sandbox.get_launcher(rules_file), "/bin/sh", "-ec", READ_FILES_SCRIPT, "sh"]
    command.append(scratch_directory)
    env["PATH"] = os.defpath
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert result.stderr == ""  # `yes` would report EPIPE if SIGPIPE were still ignored.
    assert result.stdout.split() == ["hidden/visible/file", "hidden/exposed", "sibling/file", "y"]


def has_landlock():
    return ctypes.CDLL(None).syscall(444, None, 0, 1) >= 2  # landlock_create_ruleset


def test_landlock_hides_directory_except_visible_paths(toolchains):
    if not has_landlock():
        pytest.skip("needs Landlock ABI 2")
    toolchains.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=toolchains.parent) as directory:
        run_in_sandbox(Path(directory), Path(directory, "sibling"))


def test_mount_namespace_keeps_new_sibling_files_readable(toolchains):
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("needs unprivileged user namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        run_in_sandbox(Path(directory), directory)
    toolchains.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=toolchains.parent) as directory:
        run_in_sandbox(Path(directory), directory, HF_HOME=f"{directory}/new")


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_build_files_hidden_during_tests_and_restored(project_with_toolchains, is_sandboxed):
    project = project_with_toolchains
    build_script = """
        mkdir "$MANYBUILD_PREFIX/share"
        touch "$MANYBUILD_PREFIX/share/data" "$HOME/state" "$TMPDIR/state" generated
        for path in "$MANYBUILD_PREFIX/share/data" "$HOME/state" "$TMPDIR/state" "$PWD/generated" \
            "$CC" "$($CC -print-sysroot)/lib64/libc.so.6" "$(command -v cmake)"
        do echo "$path"; done > paths
    """
    test_script = """
        test -f "$MANYBUILD_PROJECT/generated"
        for path in $(cat "$MANYBUILD_PROJECT/paths"); do
            if head -c 1 "$path" > /dev/null 2>&1; then echo "readable: ${path##*/}"; fi
        done
        touch "$HOME/new" "$TMPDIR/new"
        exit 7
    """
    config = f"""
        build.command = "sh -e build.sh"
        package.version = "1.0"
        test.command = 'sh -e "$MANYBUILD_PROJECT/test.sh"'
        test.sandbox = {str(is_sandboxed).lower()}
    """
    (project.directory / "pyproject.toml").unlink()
    project.write_files(
        {"build.sh": build_script, "test.sh": test_script, "manybuild.toml": config}
    )
    variant = project.build_single_variant(status=1)
    assert "exited with status 7" in variant["error"]
    readable_lines = [line for line in variant.log.splitlines() if line.startswith("readable: ")]
    if not is_sandboxed:
        assert readable_lines == ["readable: libc.so.6", "readable: cmake"]
        assert project.run_command("shell", "-c", 'cat generated "$HOME/state"').returncode == 0
    elif has_landlock():
        assert readable_lines == []
