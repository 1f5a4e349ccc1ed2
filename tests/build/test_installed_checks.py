"""The checks that need the installed artifact: the tag's loader, static links and shebangs."""

from support.binary_factory import (
    MODULE_SOURCE,
    binary_factory,
    create_tar_bytes,
    list_finding_causes,
    verify_artifact,
)
from support.local_wheels import write_wheel

__all__ = ["binary_factory"]

CONFIG = 'build.command = "sh -e build.sh"\npackage.version = "1.0"\n'
MAIN_SOURCE = "int answer(void); int main(void) { return answer() != 42; }\n"
ANSWER_SOURCE = "int answer(void) { return 42; }\n"


def test_unversioned_symbols_resolved_against_tag_glibc(binary_factory):
    source = "extern char __libc_single_threaded; int gettid(void), pthread_create(void);"
    source += "int use(void) { return __libc_single_threaded + gettid() + pthread_create(); }"
    library = binary_factory.compile_source(source + MODULE_SOURCE, "-w")
    (finding,) = verify_artifact(binary_factory.create_wheel({"a.so": library})).findings
    assert finding.cause == "glibc-too-old"
    assert "requires __libc_single_threaded, gettid of glibc 2.32" in finding.evidence
    assert (
        list_finding_causes(
            binary_factory.create_wheel({"a.so": library}, tags="cp312-cp312-manylinux_2_34_x86_64")
        )
        == []
    )

    def create_archive(source):
        files = {
            "lib/liba.a": binary_factory.create_static_library(
                binary_factory.compile_source(source, "-w", name="a.o")
            )
        }
        return binary_factory.write_file("a-manylinux_2_28_x86_64.tar", create_tar_bytes(files))

    assert list_finding_causes(create_archive(source)) == ["glibc-too-old"]
    assert (
        list_finding_causes(
            create_archive("int stat(void), other(void); void *uses[] = {stat, other};")
        )
        == []
    )


def test_installed_checks_report_loader_link_and_shebang_errors(project_with_toolchains):
    build_script = r"""
        mkdir "$MANYBUILD_PREFIX/bin" "$MANYBUILD_PREFIX/lib"
        $CC -c -fPIC answer.c recent.c
        cd "$MANYBUILD_PREFIX"
        objects="$MANYBUILD_PROJECT"
        $CC "$objects/main.c" "$objects/answer.o" -Wl,--dynamic-linker=/nix/ld.so -o bin/foreign
        $CXX -shared -fPIC "$objects/inner.cpp" -o lib/libinner.so
        $CC -shared "$objects/recent.o" -Wl,--no-as-needed -Llib -linner -o lib/librecent.so
        # Only the executable's loader can tell that it does not load the plugin.
        $CC -shared "$objects/answer.o" -o lib/libplugin.so
        $CC -shared -fPIC "$objects/caller.c" -o lib/libcaller.so
        $CC "$objects/main.c" -Danswer=call -Llib -lcaller -o bin/underlinked
        ar rcT lib/libthin.a "$objects/answer.o"
        $CC -c -flto "$objects/answer.c" -o "$objects/lto.o"
        objcopy --wildcard --remove-section='.gnu.lto_*' "$objects/lto.o"
        ar rc lib/libemptylto.a "$objects/lto.o"
        $CC -c "$objects/dependent.c" -o "$objects/dependent.o"
        ar rc lib/libdependent.a "$objects/dependent.o"
        head -c 600 /dev/zero > "$objects/junk.o"
        ar rc lib/libjunk.a "$objects/answer.o" "$objects/junk.o"
        printf '#!/home/builder/venv/bin/python\n' > bin/absolute
        printf '#!/usr/bin/env -S no-such-interpreter -x\n' > bin/env
        printf '#!/bin/sh\r\n' > bin/crlf
        printf '#!/usr/bin/env python3\n' > bin/correct
        printf '#!/no/such/python\n' > lib/module.py
        chmod +x bin/* lib/module.py
    """
    new_symbol_declaration = "void _ZSt28__throw_bad_array_new_lengthv(void);\n"  # GLIBCXX_3.4.29
    files = {
        "build.sh": build_script,
        "manybuild.toml": CONFIG,
        "main.c": MAIN_SOURCE,
        "answer.c": ANSWER_SOURCE,
        "dependent.c": "extern __thread int state; int main(void) { return state; }\n"
        "__attribute__((constructor)) void reset(void) { state = 0; }\n",
        "inner.cpp": "int *allocate() { return new int; }\n",
        "caller.c": "int answer(void); int call(void) { return answer(); }\n",
        "recent.c": new_symbol_declaration
        + "void fail(void) { _ZSt28__throw_bad_array_new_lengthv(); }\n",
    }
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    variant = project_with_toolchains.write_files(files).build_single_variant(status=1)
    findings = {f["evidence"].split()[0]: f for f in variant["findings"]}
    assert {path: finding["cause"] for path, finding in findings.items()} == {
        "lib/librecent.so": "unresolved-symbol",
        "lib/libcaller.so": "unresolved-symbol",
        "lib/libthin.a": "static-library-unusable",
        "lib/libemptylto.a": "static-library-unusable",
        "lib/libjunk.a": "static-library-unusable",
        "bin/foreign": "interpreter-missing",
        "bin/absolute": "interpreter-missing",
        "bin/env": "interpreter-missing",
        "bin/crlf": "interpreter-missing",
    }
    assert "__throw_bad_array_new_length" in findings["lib/librecent.so"]["evidence"]


def test_embedded_python_requires_excluded_libpython(project_with_toolchains):
    project = project_with_toolchains
    build_script = """
        mkdir "$MANYBUILD_PREFIX/bin"
        home=$(python -c "import sys; print(sys.base_prefix)")
        $CC main.c -L"$home/lib" -lpython3.12 -o "$MANYBUILD_PREFIX/bin/runner"
    """
    source = "const char *Py_GetVersion(void); int main(void) { return *Py_GetVersion() != '3'; }\n"
    config = CONFIG + 'package.outputs = ["wheel"]\n'
    project.write_files({"build.sh": build_script, "main.c": source}).write_config(config)
    (finding,) = project.build_single_variant(status=1)["findings"]
    assert "imports Py_GetVersion" in finding["evidence"]
    assert 'package.exclude = ["libpython*"]' in finding["fix"]
    config += 'package.exclude = ["libpython*"]\n'
    config += """test.command = '"$(find "$VIRTUAL_ENV" -name runner)" && echo it starts'"""
    assert "\nit starts" in project.write_config(config).build_single_variant().log


def test_requirement_library_not_taken_from_toolchain(project_with_toolchains, tmp_path):
    """The toolchain has libbz2, as do nearly every system and the test environment's Python."""
    project = project_with_toolchains
    source = "char *BZ2_bzlibVersion(void); int answer(void) { return *BZ2_bzlibVersion(); }\n"
    requirement = write_wheel(tmp_path, "compression", {"compression_libs/libbz2.so.2": ""})
    config = 'toolchain.packages = ["bzip2"]\npackage.exclude = ["libbz2*"]\n'
    project.write_setuptools_project(source, extension='libraries=["bz2"]')
    project.write_config(f'{config}test.requires = ["{requirement}"]')
    assert project.build_single_variant().answer == ord("1")
    project.write_config(f'{config}package.requires = ["{requirement}"]')
    (finding,) = project.build_single_variant(status=1)["findings"]
    assert finding["cause"] == "shared-library-missing"
    assert "requirements must supply libbz2.so.1" in finding["fix"]
