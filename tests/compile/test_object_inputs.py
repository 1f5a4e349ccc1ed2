"""Inputs of an object that do not appear in its preprocessed text."""

import os
import shutil
import sys

import pytest
from support.compile_harness import DIRECT_HIT, HIT, MISS, CompileHarness

from manybuild.compile.launcher import run_traced
from manybuild.util.files import write_script

INCBIN = '__asm__(".data\\n" ".INC" "BIN \\"%s\\"\\n.text");'


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("main.c", INCBIN % "blob"),
        ("main.S", '.macro embed suffix\n.inc\\suffix "blob"\n.endm\nembed bin'),
        ("main.S", '.data\n.include "blob"'),
    ],
)
def test_assembler_only_input_prevents_caching(harness, source, text):
    objects = set()
    for content in (".byte 1", ".byte 2"):
        status = harness.write_files({source: text, "blob": content}).compile_and_compare(
            source=source
        )
        assert status == "the compiler read blob, which the preprocessor did not"
        objects.add(harness.object_bytes)
    assert len(objects) == 2


def test_header_read_by_assembler_revalidated(harness):
    harness.write_files({"main.c": '#include "config.h"\n' + INCBIN % "config.h"})
    for value in (1, 2):
        assert (
            harness.write_files({"config.h": f"#define UNUSED {value}"}).compile_and_compare()
            != HIT
        )


def test_external_assembler_input_revalidated(harness):
    library = harness.root / "libembedded.so"
    harness.write_files({"main.c": INCBIN % library})
    for content in ("one", "two"):
        library.write_text(content)
        assert [harness.compile_and_compare(), harness.compile_and_compare()] == [MISS, DIRECT_HIT]


def test_target_pragma_branch_affects_key(gcc_harness):
    source = """
        #pragma GCC target("avx2")
        #ifdef __AVX2__
        #include "wide.h"
        int value = WIDE + OFFSET;
        #endif
    """
    objects = set()
    for wide_value, offset in [(1, 0), (2, 0), (2, 10)]:
        gcc_harness.write_files({"main.c": source, "wide.h": f"#define WIDE {wide_value}"})
        gcc_harness.compile_and_compare(f"-DOFFSET={offset}")
        objects.add(gcc_harness.object_bytes)
    assert len(objects) == 3


@pytest.mark.parametrize("origin", ["command line", "header", "existence"])
@pytest.mark.parametrize(
    ("pragma", "values"),
    [
        (
            "#pragma clang attribute push(__attribute__((target(VALUE))), apply_to = function)",
            ('"avx2"', '"sse2"'),
        ),
        ('_Pragma("pack(VALUE)")', ("1", "2")),
    ],
)
def test_macro_in_pragma_affects_key(clang_harness, pragma, values, origin):
    body = """
        struct s { char c; long l; };
        void add(struct s *p, int *restrict a) { p->l = 1; for (int i = 0; i < 64; i++) a[i]++; }
    """
    end = "#pragma clang attribute pop" if "attribute" in pragma else ""
    clang_harness.write_files({"main.c": f'#include "value.h"\n{pragma}\n{body}\n{end}'})
    first, second = (f"#define VALUE {value}" for value in values)
    conditional_define = f"#if __has_include(<flag>)\n{first}\n#else\n{second}\n#endif"
    objects = set()
    for value in values:
        header = {"header": f"#define VALUE {value}", "existence": conditional_define}.get(
            origin, ""
        )
        flag = "" if origin == "existence" and value == values[0] else None
        clang_harness.write_files({"value.h": header, "inc/flag": flag})
        define = f"'-DVALUE={value}'" if origin == "command line" else ""
        assert clang_harness.compile_and_compare(f"-O2 -Iinc {define}") == MISS
        objects.add(clang_harness.object_bytes)
    assert len(objects) == 2


def test_safe_pragmas_allow_sharing_with_unused_macros(harness):
    source = """
        #include "config.h"
        #include <xmmintrin.h>
        #pragma pack(push, 1)
        #pragma GCC diagnostic ignored "-Wunused"
        int value = USED;
    """
    for variant, expected in [("a", MISS), ("b", HIT)]:
        config = f"/* Generated. */\n#define USED 1\n#define UNUSED_{variant} \\\n 1"
        harness.write_files({"main.c": source, "config.h": config}, variant)
        assert harness.compile_and_compare(f"-g -DAXIS_{variant}", variant=variant) == expected


@pytest.mark.parametrize("options", ["-g", "-fsanitize=undefined"])
def test_whitespace_affects_key_with_debug_info(harness, options):
    harness.write_files({"main.c": '#include "generated.h"'})
    for spacing in (" ", "      "):
        harness.write_files({"generated.h": f"int add(int a) {{ return{spacing}a + 1; }}"})
        assert harness.compile_and_compare(options) == MISS


@pytest.mark.parametrize(
    "options",
    ["-fsanitize=address,undefined", "-g -flto -frandom-seed=1", "-g -fdebug-prefix-map={root}=X"],
)
def test_object_with_embedded_path_not_shared(harness, options):
    options = options.replace("{root}", str(harness.root))
    for variant in "ab":
        harness.write_files({"main.c": "int g[2]; int add(int a) { return g[a] + a; }"}, variant)
        assert harness.compile_and_compare(options, source="{src}/main.c", variant=variant) == MISS
    assert harness.compile_and_compare(options, source="{src}/main.c") == DIRECT_HIT


def test_lto_object_is_deterministic(gcc_harness):
    gcc_harness.write_files({"main.c": "int value;"}).run_command("-flto -c main.c")
    gcc_harness.start_run(verify_hits=True)
    assert gcc_harness.run_command("-flto -c main.c") == "verified"


def test_precompiled_header_keyed_on_inputs(harness):
    suffix, include_option = (
        (".pch", "-include-pch pch.h.pch")
        if harness.compiler.is_clang
        else (".gch", "-include pch.h")
    )
    output = harness.get_source_directory() / "main.o"
    harness.write_files(
        {"main.c": "int value(void) { return limit(); }", "pch.h": '#include "limit.h"'}
    )

    def compile_with_value(value, *, precompile=True):
        harness.start_run()
        harness.write_files({"limit.h": f"static int limit(void) {{ return {value}; }}"})
        if precompile:
            harness.run_command(f"-x c-header pch.h -o pch.h{suffix}")
        status = harness.run_command(f"{include_option} -fpch-preprocess -c main.c -o {output}")
        harness.assert_equals_plain_compile(output)
        return status

    assert [
        compile_with_value(1),
        compile_with_value(1),
        compile_with_value(2),
        compile_with_value(1),
    ] == [MISS, DIRECT_HIT, MISS, HIT]
    # gcc uses an outdated precompiled header, so the cache must too.
    if not harness.compiler.is_clang:
        first_object = harness.object_bytes
        compile_with_value(2, precompile=False)
        assert harness.object_bytes == first_object


def test_unknown_env_var_hidden_from_cached_compile(gcc_harness):
    gcc_harness.write_files({"main.c": "int value;"})
    assert gcc_harness.compile_and_compare(env={"USE_CUDA": "0"}) == MISS
    assert gcc_harness.compile_and_compare(env={"USE_CUDA": "1"}) == DIRECT_HIT
    assert gcc_harness.compile_and_compare(env={"GCC_ANYTHING": "1"}) == MISS
    assert "LD_PRELOAD" in gcc_harness.compile_and_compare(env={"LD_PRELOAD": "libm.so.6"})


@pytest.mark.parametrize("variable", ["EXTRA_FLAGS", "CFLAGS"])
def test_wrapper_script_keyed_on_referenced_env_vars(tmp_path, variable):
    write_script(tmp_path / "wrapper", f'exec {shutil.which("gcc")} ${variable} "$@"')
    harness = CompileHarness(tmp_path, tmp_path / "wrapper").write_files(
        {"main.c": "void f(void) {}"}
    )
    statuses = [
        harness.compile_and_compare(env={variable: flags}) for flags in ("-O0", "-O2", "-O0")
    ]
    assert statuses == [MISS, MISS, DIRECT_HIT]


def test_delegating_wrapper_not_cached(tmp_path):
    delegate = 'case "$*" in *" -c "*) echo object > main.o; exit;; esac'
    write_script(tmp_path / "wrapper", f'{delegate}; exec {shutil.which("gcc")} "$@"')
    harness = CompileHarness(tmp_path, tmp_path / "wrapper").write_files({"main.c": "int a;"})
    assert "no traced compiler process opened" in harness.run_command("-c main.c")


def test_project_assembler_prevents_caching(gcc_harness):
    gcc_harness.write_files({"main.c": "int value;"}).compile_and_compare()
    directory = gcc_harness.get_source_directory()
    write_script(directory / "as", f'exec {shutil.which("as")} --defsym patched=1 "$@"')
    status = gcc_harness.compile_and_compare(env={"PATH": f"{directory}:{os.environ['PATH']}"})
    assert status == f"the compiler read {directory}/as, which the preprocessor did not"


def test_extra_output_prevents_caching(gcc_harness):
    status = gcc_harness.write_files({"main.c": "int a;"}).compile_and_compare(
        env={"DEPENDENCIES_OUTPUT": "deps"}
    )
    assert status == "the compiler also wrote deps"


def test_header_modified_during_compile_prevents_caching(tmp_path):
    edit = 'case "$*" in *" -c "*) echo "int edited;" > value.h;; esac'
    write_script(tmp_path / "wrapper", f'({edit}); exec {shutil.which("gcc")} "$@"')
    harness = CompileHarness(tmp_path, tmp_path / "wrapper")
    harness.write_files({"main.c": '#include "value.h"', "value.h": "int original;"})
    assert harness.run_command("-c main.c") == "the compiler also wrote value.h"


def test_secret_read_by_assembler_not_stored(gcc_harness):
    (gcc_harness.root / "token").write_text("long secret")
    gcc_harness.write_files({"main.c": INCBIN % (gcc_harness.root / "token")})
    assert "build.secrets" in gcc_harness.compile_and_compare(secrets=[b"long secret"])
    assert not list(gcc_harness.root.glob("objects/??/*"))


def test_compile_uncached_without_ptrace(tmp_path):
    # A process has at most one tracer, so a nested tracer fails.
    script = f"""
from pathlib import Path
from support.compile_harness import CompileHarness
harness = CompileHarness(Path({str(tmp_path)!r}))
print(harness.write_files({{"main.c": "int a;"}}).compile_and_compare())
"""
    env = {**os.environ, "PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    output = run_traced([sys.executable, "-c", script], str(tmp_path), env).result.stdout.decode()
    assert "cannot be traced" in output
