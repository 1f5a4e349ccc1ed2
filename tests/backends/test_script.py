from support.faults import write_library_project

from manybuild.binary import elf

MAKEFILE = """\
install:
\t$(CC) -shared -fPIC -Wl,-soname,libtiny.so.1 core.c -lxxhash -o libtiny.so.1.0
\t$(CC) main.c libtiny.so.1.0 -Wl,-rpath,$(PREFIX)/lib -o tiny
\tldd /bin/sh > libraries && grep -q libc.so libraries && ! grep manybuild libraries
\t$(CC) -flto -c core.c && $$AR rc libcore.a core.o && $(CC) main.c libcore.a -lxxhash
\tmkdir -p $(PREFIX)/bin $(PREFIX)/lib/pkgconfig
\tcp tiny $(PREFIX)/bin
\tcp libtiny.so.1.0 $(PREFIX)/lib
\tln -s $(PREFIX)/lib/libtiny.so.1.0 $(PREFIX)/lib/libtiny.so.1
\techo prefix=$(PREFIX) > $(PREFIX)/lib/pkgconfig/tiny.pc
"""


def test_makefile_produces_three_relocatable_outputs(project_with_toolchains, tmp_path):
    files = {
        "Makefile": MAKEFILE,
        "core.c": "#include <xxhash.h>\nint answer(void) { return XXH_versionNumber() > 0; }\n",
        "main.c": "int answer(void);\nint main(void) { return !answer(); }\n",
        "manybuild.toml": """
            toolchain.packages = ["xxhash"]
            build.command = 'make install PREFIX="$MANYBUILD_PREFIX"'
            package = { name = "tiny", version = "1", outputs = ["archive", "conda", "wheel"] }
            test.command = '"$(find "$MANYBUILD_PREFIX" -path "*/bin/tiny")" && echo ran it'
        """,
    }
    variant = project_with_toolchains.write_files(files).build_single_variant()
    assert variant.log.count("\nran it\n") == 3
    prefix = variant.extract_archive(tmp_path)
    assert (prefix / "lib/libtiny.so.1").readlink().name == "libtiny.so.1.0"
    assert (prefix / "lib/pkgconfig/tiny.pc").read_text() == "prefix=${pcfiledir}/../..\n"
    assert elf.read_dynamic_section(prefix / "bin/tiny").rpaths == ["$ORIGIN/../lib"]
    assert len(list(prefix.glob("lib/libxxhash-*"))) == 1
    assert "tiny/lib/libtiny.so.1" in variant.read_wheel_members()


def test_script_must_produce_wheel_or_prefix(project_with_toolchains):
    project_with_toolchains.write_setuptools_project().write_config(
        'build.command = "python setup.py bdist_wheel"'
    )
    assert project_with_toolchains.build_single_variant().answer == 42
    project_with_toolchains.write_config('build.command = "true"')
    assert (
        project_with_toolchains.build_single_variant(status=1)["findings"][0]["cause"]
        == "nothing-installed"
    )


def test_test_command_runs_for_prefix_with_python_axis(project_with_toolchains):
    write_library_project(
        project_with_toolchains, extra_config='matrix.python = ["3.12"]\ntest.command = "exit 7"'
    )
    assert "exited with status 7" in project_with_toolchains.build_single_variant(status=1).log
