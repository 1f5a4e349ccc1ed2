"""Paths of the build host's cache in packaged files."""

import re
import subprocess
from pathlib import Path

import pytest

from manybuild.package import path_fragments, shell_scripts

CONFIG = 'build.command = "sh -e build.sh"\npackage.version = "1.0"\n'
PRINT_VALUE_SOURCE = "#include <stdio.h>\nint main(void) { return puts(VALUE) < 0; }\n"
# The linker stores "on" and "default" as the suffixes of the two paths.
PRINT_SUFFIXES_SOURCE = """
#include <stdio.h>
int main(void) { return printf("%s %s %s %s", PYTHON, ROOT, "on", "default") < 0; }
"""
OPEN_JOINED_PATH = """
#include <stdio.h>
const char *volatile root = ROOT;
int main(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/assets/table.txt", root);
    return !fopen(path, "r");
}
"""
# The optimiser replaces this call, like std::string's constructor, with stores of constants.
COPY_VALUE = """
#include <stdio.h>
#include <string.h>
int main(void) {
    char path[4096];
    return !fopen(strcpy(path, VALUE), "r");
}
"""


def run_executable(path):
    return subprocess.check_output([path], text=True).strip()


def test_paths_are_relocated_or_anonymized(project_with_toolchains, toolchains, tmp_path):
    build_script = r"""
        prefix=$MANYBUILD_PREFIX
        mkdir "$prefix/bin" "$prefix/share" "$prefix/share/locale"
        mkdir module && touch module/module.c module/README.txt
        echo content > "$prefix/share/data"
        compile() { $CC -DVALUE="\"$2\"" print.c -o "$prefix/bin/$1"; }
        compile banner "built with --prefix=$prefix -I$PWD, by $CC"
        compile locale-directory "$prefix/share/locale"
        compile sed-path "$(command -v sed)"
        compile source-directory "$PWD/module"
        compile exempt "$prefix/share/data"
        compile url "https://example.org$CACHE/downloads/model.bin"
        $CC -Os -DPYTHON="\"$(command -v python)\"" -DROOT="\"${PWD%/*}\"" suffixes.c \
            -o "$prefix/bin/suffixes"
        printf '#!/bin/sh\n%s %s\n' "$(command -v cat)" "$prefix/share/data" > "$prefix/bin/wrapper"
        printf '#!%s\nprint("from python")\n' "$(command -v python)" > "$prefix/bin/tool"
        chmod +x "$prefix"/bin/*
        echo "config = {'compiler': '$CC', 'root': '$PWD', 'source': '$PWD/print.c'}" \
            > "$prefix/share/config.py"
    """
    config = CONFIG + 'package.outputs = ["archive", "conda"]\nverify.build-paths = ["exempt"]\n'
    config += """test.command = 'test "$(wrapper)" = content'\npackage.debug-symbols = "split"\n"""
    build_script = build_script.replace("$CACHE", str(toolchains))
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    project_with_toolchains.write_files(
        {"build.sh": build_script, "print.c": PRINT_VALUE_SOURCE, "manybuild.toml": config}
    )
    project_with_toolchains.write_files({"suffixes.c": PRINT_SUFFIXES_SOURCE})
    variant = project_with_toolchains.build_single_variant()
    root = variant.extract_archive(tmp_path / "a directory")
    debug_root = variant.extract_archive(tmp_path, ".debug.tar.gz")
    for path in filter(lambda path: path.is_file(), [*root.rglob("*"), *debug_root.rglob("*")]):
        assert path.stem == "url" or bytes(toolchains) not in path.read_bytes(), path
    outputs = {path.name: re.sub("/+", "/", run_executable(path)) for path in root.glob("bin/*")}
    assert outputs == {
        "banner": "built with --prefix=/opt/manybuild-prefix -I/manybuild/src, by /usr/bin/gcc",
        "locale-directory": "/opt/manybuild-prefix/share/locale",
        "sed-path": "/usr/bin/sed",
        "source-directory": "/manybuild/src/module",
        "exempt": "/opt/manybuild-prefix/share/data",
        "url": f"https:/example.org{toolchains}/downloads/model.bin",
        "suffixes": "/usr/bin/python /manybuild/default on default",
        "wrapper": "content",
        "tool": "from python",
    }
    assert "{'compiler': 'gcc', 'root': '/manybuild/src'" in (root / "share/config.py").read_text()


def test_runtime_build_path_fails_variant(project_with_toolchains):
    build_script = r"""
        prefix=$MANYBUILD_PREFIX
        mkdir "$prefix/bin" "$prefix/share"
        cp assets/table.txt "$prefix/share/copy.txt"
        compile() { $CC -DVALUE="\"$2\"" print.c -o "$prefix/bin/$1"; }
        compile staged-directory "$prefix/share"
        compile staged-command "cat $prefix/share/copy.txt"
        compile source-file "$PWD/assets/table.txt"
        compile source-directory "$PWD/assets"
        compile toolchain-library "$($CC -print-sysroot)/lib64/libm.so.6"
        compile deleted-prefix "$TMPDIR/deleted/share/copy.txt"
        compile incomplete-name "$PWD/assets/tab%s.txt"
        $CC -DROOT="\"$PWD\"" join.c -o "$prefix/bin/joined"
        echo "ROOT = '$PWD'; DATA = join(ROOT, 'assets/table.txt')" > "$prefix/share/joined.py"
        echo "DATA = '$prefix/share/copy.txt'" > "$prefix/share/module.py"
        ln -s "$PWD/assets/table.txt" "$prefix/share/symlink"
    """
    files = {"build.sh": build_script, "print.c": PRINT_VALUE_SOURCE, "assets/table.txt": "1"}
    files["join.c"] = OPEN_JOINED_PATH
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    variant = project_with_toolchains.write_files(
        files | {"manybuild.toml": CONFIG}
    ).build_single_variant(status=1)
    assert [finding["cause"] for finding in variant["findings"]] == ["build-path-left"]
    assert set(re.findall(r"manybuild: \w+/(\S+) refers to", variant.log)) == {
        *("staged-directory", "staged-command", "source-file", "source-directory"),
        *("toolchain-library", "deleted-prefix", "module.py", "symlink"),
        *("incomplete-name", "joined", "joined.py"),
    }


CMAKE_PROJECT = r"""
cmake_minimum_required(VERSION 3.20)
project(tiny VERSION 1.0 LANGUAGES C)
set(prefix ${CMAKE_INSTALL_PREFIX})
set(CMAKE_INSTALL_RPATH ${prefix}/lib)
function(add_program name source value)
  add_executable(${name} ${source})
  target_compile_definitions(${name} PRIVATE "VALUE=\"${value}\"")
  install(TARGETS ${name})
endfunction()
add_program(data-directory print.c ${prefix}/share/tiny)
add_program(bare-prefix print.c ${prefix})
add_program(inlined-prefix copy.c ${prefix})
add_program(inlined-directory copy.c ${prefix}/share/tiny)
add_program(inlined-file copy.c ${prefix}/share/tiny/table.txt)
add_program(exempt print.c ${prefix})
add_program(banner print.c "tiny 1.0, prefix: ${prefix}")
add_program(locale-directory print.c ${prefix}/share/locale)
add_program(optional-configuration print.c ${prefix}/etc/tiny.conf)
function(add_text name directory text)
  file(WRITE ${CMAKE_BINARY_DIR}/${name} "${text}\n")
  install(FILES ${CMAKE_BINARY_DIR}/${name} DESTINATION ${directory})
endfunction()
add_text(table.txt share/tiny 1)
add_text(module.py share/tiny "DATA = '${prefix}/share/tiny'")
add_text(tiny.pc lib/pkgconfig "prefix=${prefix}")
add_text(tiny-config.cmake lib/cmake/tiny "set(TINY_DATA \"${prefix}/share/tiny\")")
add_text(config.h include "#define TINY_PREFIX \"${prefix}\"")
add_text(tiny.1 share/man/man1 ".SH FILES\n${prefix}/share/tiny")
add_text(wrapper bin "#!/bin/sh\ncat ${prefix}/share/tiny/table.txt")
"""


def test_a_cmake_build_fails_if_code_would_open_the_install_prefix(project_with_toolchains):
    files = {"CMakeLists.txt": CMAKE_PROJECT, "print.c": PRINT_VALUE_SOURCE, "copy.c": COPY_VALUE}
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    project_with_toolchains.write_files(
        files | {"manybuild.toml": 'verify.build-paths = ["exempt"]'}
    )
    variant = project_with_toolchains.build_single_variant(status=1)
    assert [finding["cause"] for finding in variant["findings"]] == ["build-path-left"]
    assert set(re.findall(r"manybuild: \S+/(\S+) refers to", variant.log)) == {
        *("data-directory", "bare-prefix", "module.py"),
        *("inlined-prefix", "inlined-directory", "inlined-file"),
    }


@pytest.mark.parametrize("padding", range(16))
def test_constants_are_reassembled_and_strings_are_not_truncated(tmp_path, padding):
    prefix = tmp_path / ("p" * padding + "refix")
    (data_file := prefix / "share/tiny/table.txt").parent.mkdir(parents=True)
    data_file.touch()

    def list_spellings(content):
        match = re.match(r"[^\0]+", content)
        return path_fragments.list_spellings(match, match[0])

    literal = f"{data_file}\0"
    if remainder := len(literal) % 16:
        assert data_file in map(Path, list_spellings(literal[:-remainder] + literal[-16:]))
    for absent_path in (f"{prefix}/share/locale", f"{prefix}/etc/tiny.conf"):
        assert list_spellings(f"{absent_path}\0") == [absent_path]


@pytest.mark.parametrize(
    "body",
    [
        "echo /old/share",
        'echo "/old/share"',
        "echo '/old/share'",
        "# It's a comment.\nprefix='/old'; echo \"$prefix/share\"",
        "cat <<END\n/old/share\nEND\n",
        "cat > /dev/null <<'END'\nIt's literal.\nEND\necho /old/share",
        ": 'two\nlines' \"it's\"; printf '%s\\n' /old/share",
    ],
)
def test_shell_prefix_relocation_in_all_quoting_contexts(body, tmp_path):
    (script := tmp_path / "new prefix/bin/script").parent.mkdir(parents=True)
    script.write_text(shell_scripts.relocate_prefix(f"#!/bin/sh\n{body}", re.compile("/old"), ".."))
    script.chmod(0o755)
    (symlink := tmp_path / "symlink").symlink_to(script)
    assert run_executable(symlink) == f"{tmp_path}/new prefix/share"
