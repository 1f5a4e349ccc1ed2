"""The target platform that a recipe selects."""

import sys
from pathlib import Path

import pytest

from manybuild.platforms.linux import LinuxPlatform


@pytest.mark.parametrize(("glibc", "expected"), [("2.17", "manylinux_2_17_aarch64"), (None, None)])
def test_portable_tag_requires_a_minimum_glibc_version(glibc, expected):
    platform = LinuxPlatform("aarch64", glibc)
    assert (platform.native_tag, platform.portable_tag) == ("linux_aarch64", expected)


def test_clang_specs_include_a_compatible_gcc():
    # The order is part of a request's identity in the lock file.
    assert LinuxPlatform("x86_64", "2.17").list_compiler_specs("clang-17") == [
        "gcc_impl_linux-64 12.*",
        "gxx_impl_linux-64 12.*",
        "sysroot_linux-64 2.17.*",
        "clang 17.*",
        "clangxx 17.*",
        "compiler-rt 17.*",
        "llvm-openmp",
    ]


def test_only_elf_files_are_linux_binaries():
    platform = LinuxPlatform("x86_64")
    assert platform.is_binary(Path(sys.executable))
    assert not platform.is_binary(Path(__file__))
