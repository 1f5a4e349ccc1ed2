"""The x86-64 level in a binary's GNU property note."""

import subprocess

from manybuild.binary import elf
from manybuild.package import isa_level

SETTINGS = """
toolchain.glibc = "2.34"
package = { name = "tiny", version = "1" }
build.command = '''
    mkdir "$MANYBUILD_PREFIX/bin"
    $CC main.c -o "$MANYBUILD_PREFIX/bin/dynamic"
    [ -z "$MARK_LEVEL" ] || $CC main.c -Wl,-z,x86-64-v3 -o "$MANYBUILD_PREFIX/bin/marked"
'''
"""


def test_an_executable_needs_only_the_level_of_its_own_code(project_with_toolchains, tmp_path):
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    project_with_toolchains.write_files(
        {"main.c": "int main(void) { return 0; }", "manybuild.toml": SETTINGS}
    )
    executable = (
        project_with_toolchains.build_single_variant().extract_archive(tmp_path / "baseline")
        / "bin/dynamic"
    )
    assert elf.read_property(executable, isa_level.read_level) == 1
    subprocess.run([executable], check=True)

    options = ["--set", 'build.env.MARK_LEVEL="1"', "--set"]
    variant = project_with_toolchains.build_single_variant(
        *options, 'build.cpu="x86-64-v2"', status=1
    )
    assert "unsupported ISA extensions" in variant.log
    variant = project_with_toolchains.build_single_variant(*options, 'build.cpu="x86-64-v3"')
    executable = variant.extract_archive(tmp_path / "v3") / "bin/marked"
    assert elf.read_property(executable, isa_level.read_level) == 3
