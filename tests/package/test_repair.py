"""The override of `platform.machine` that lets auditwheel repair a cross-compiled wheel."""

import platform
import subprocess

from manybuild.package import repair

NATIVE_ARCH = platform.machine()
CROSS_ARCH = "aarch64" if NATIVE_ARCH == "x86_64" else "x86_64"


def read_repair_help(arch):
    command = [*repair.get_auditwheel_command(arch), "repair", "--help"]
    return subprocess.check_output(command, text=True)


def test_installed_auditwheel_needs_and_honors_the_override():
    """A canary: it fails for an unknown auditwheel, and for one that needs no override."""
    assert f"manylinux_2_28_{CROSS_ARCH}" not in read_repair_help(NATIVE_ARCH)
    assert f"manylinux_2_28_{CROSS_ARCH}" in read_repair_help(CROSS_ARCH)


def test_native_build_and_unknown_version_are_not_patched(monkeypatch):
    native_command = repair.get_auditwheel_command(NATIVE_ARCH)
    assert "platform.machine" not in native_command[-1]
    monkeypatch.setattr(repair, "_PATCHABLE_AUDITWHEEL_MAJOR", "0")
    assert repair.get_auditwheel_command(CROSS_ARCH) == native_command
