"""Direct mode: when preprocessing is skipped, and that the object equals the compiler's."""

import os
import random
from pathlib import Path

import pytest
from support.compile_harness import DIRECT_HIT, HIT, MISS

from manybuild.cache.directory import Cache

VALUE_SOURCE = (
    "#include <stddef.h>\n#include <value.h>\nint value = VALUE; const char *file = FILE_;"
)
BASE_FILES = {"main.c": VALUE_SOURCE, "inc/value.h": "#define VALUE 1\n#define FILE_ __FILE__"}


def test_irrelevant_include_directory_keeps_direct_hit(harness):
    harness.write_files(BASE_FILES | {"py310/Python.h": ""})
    assert harness.compile_and_compare("-Ipy310 -I{src}/inc") == MISS
    assert harness.compile_and_compare("-Ipy310 -I{src}/inc") == DIRECT_HIT
    harness.write_files(BASE_FILES | {"py311/Python.h": ""}, "b")
    assert (
        harness.compile_and_compare("-Ipy311 -Iabsent -I{src}/inc -MD", variant="b") == DIRECT_HIT
    )
    assert str(harness.root / "work/b/src/inc/value.h") in harness.depfile
    harness.write_files({"py311/value.h": '#define VALUE 2\n#define FILE_ ""'}, "b")
    assert harness.compile_and_compare("-Ipy311 -I{src}/inc", variant="b") == MISS
    assert harness.compile_and_compare("-Ipy310 -I{src}/inc") == DIRECT_HIT


@pytest.mark.parametrize(
    ("initial_files", "options", "changed_files"),
    [
        (
            {"main.c": "#include <limits.h>\nint a = CHAR_BIT;"},
            "-Iinc",
            {"inc/limits.h": "enum{CHAR_BIT};"},
        ),
        # A header that a compiler header includes can be shadowed too.
        (
            {"main.c": "#include <stdint.h>"},
            "-Iinc",
            {"inc/bits/types.h": "#include_next <bits/types.h>\nint a;"},
        ),
        ({"main.c": '#include "x.h"', "inc/x.h": "int a;"}, "-Iinc", {"x.h": "int b;"}),
        ({"main.c": "", "inc/x.h": "int a;"}, "-Iinc -include x.h", {"x.h": "int b;"}),
        (
            {"main.c": "#if __has_include(<x.h>)\nint a;\n#endif", "inc/x.h": ""},
            "-Iinc",
            {"inc/x.h": None},
        ),
        (
            {"main.c": "#if HAS\nint a;\n#endif"},
            "-Iinc -DHAS=__has_include(<x.h>)",
            {"inc/x.h": ""},
        ),
        (
            {"main.c": "#define N <x.h>\n#if __has_include(N)\nint a;\n#endif"},
            "-Iinc",
            {"inc/x.h": ""},
        ),
        (
            {"main.c": "#define N <x.h>\n#include N", "b/x.h": "int a;"},
            "-Ia -Ib",
            {"a/x.h": "int b;"},
        ),
        (
            {
                "main.c": "#define CAT(a, b, c) a##b##c\n"
                "#if CAT(__h, as_in, clude)(<s/x.h>)\nint a;\n#endif"
            },
            "-Iinc",
            {"inc/s/x.h": ""},
        ),
        ({"main.c": "#inc\\\nlude <x.h>", "b/x.h": "int a;"}, "-Ia -Ib", {"a/x.h": "int b;"}),
        (
            {"main.c": "#include <x.h>", "b/x.h": "int a;"},
            "-iquote b -idirafter a -idirafter b",
            {"a/x.h": "int b;"},
        ),
        (
            # The second name was never read, and so is in no depfile.
            {
                "main.c": '#include "p/x.h"\n#include <../x.h>',
                "p/x.h": "#pragma once",
                "p/q/y": "",
                "a/b/y": "",
            },
            "-Ia/b -Ip/q",
            {"a/x.h": "int b;"},
        ),
        (
            {"main.c": "#include <x.h>", "a/x.h": "#include_next <x.h>", "c/x.h": "int c;"},
            "-Ia -Ib -Ic",
            {"b/x.h": "int b;"},
        ),
    ],
)
def test_cache_miss_after_header_added_or_removed(harness, initial_files, options, changed_files):
    assert harness.write_files(initial_files).compile_and_compare(options) == MISS
    first_object = harness.object_bytes
    assert harness.compile_and_compare(options) == DIRECT_HIT
    assert harness.write_files(changed_files).compile_and_compare(options) == MISS
    assert harness.object_bytes != first_object


def test_cache_miss_when_new_directory_resolves_include(harness):
    harness.write_files({"main.c": "#if __has_include(<s/x.h>)\nint a;\n#endif", "new/s/x.h": ""})
    assert harness.compile_and_compare() == MISS
    assert harness.compile_and_compare("-Inew") == MISS


@pytest.mark.parametrize("option", ["-I", "-isystem"])
def test_cache_miss_after_symlink_retarget(harness, option):
    source = '#include "x.h"\n#define NAME(n) <n.h>\n#include NAME(alias)'
    harness.write_files({"main.c": source, "x.h": "#pragma once\nint x;", "y.h": "int y;"})
    # A long name, since gcc would open a system header by its real path if that were shorter.
    link = harness.get_source_directory() / ("long" * 60) / "alias.h"
    link.parent.mkdir()
    for target in ("x.h", "y.h"):
        link.unlink(missing_ok=True)
        link.symlink_to(f"../{target}")
        assert harness.compile_and_compare(f"{option} {link.parent}") == MISS


def test_pragma_once_copy_differs_from_hard_link(harness):
    header = "#pragma once\n1,"
    harness.write_files(
        {"main.c": 'int all[] = {\n#include "x.h"\n#include "y.h"\n};', "x.h": header}
    )
    directory = harness.get_source_directory()
    os.link(directory / "x.h", directory / "y.h")
    assert harness.compile_and_compare() == MISS
    harness.write_files({"y.h": None}).write_files({"y.h": header})
    os.utime(directory / "y.h", (1, 1))
    assert harness.compile_and_compare() == MISS


def test_cwd_affects_absolute_source_name(harness):
    harness.write_files({"sub/main.c": "const char *file = __FILE__;"})
    for cwd in (".", "sub"):
        assert harness.compile_and_compare(source="{src}/sub/main.c", cwd=cwd) == MISS


@pytest.mark.parametrize("macro", ["__DATE__", "__TIME__", "CAT(__DA, TE__)", "TEXT(__DATE__)"])
def test_time_macro_disables_direct_mode(harness, macro):
    helpers = "#define CAT(a, b) a##b\n#define QUOTE(a) #a\n#define TEXT(a) QUOTE(a)"
    harness.write_files({"main.c": f"{helpers}\nconst char *now = {macro};"})
    for epoch in ("0", "100000"):
        assert harness.compile_and_compare(env={"SOURCE_DATE_EPOCH": epoch}) == MISS


def test_cpath_affects_key(harness):
    harness.write_files(BASE_FILES | {"other/value.h": '#define VALUE 2\n#define FILE_ ""'})
    for directory in ("inc", "other"):
        assert harness.compile_and_compare(env={"CPATH": directory}) == MISS
    assert harness.compile_and_compare(env={"CPATH": "inc"}) == DIRECT_HIT


def test_secrets_disable_direct_mode(gcc_harness):
    gcc_harness.write_files(BASE_FILES)
    statuses = [
        gcc_harness.compile_and_compare("-Iinc", secrets=[b"long secret"]) for _ in range(2)
    ]
    assert statuses == [MISS, HIT]


def test_recovers_from_corrupted_manifest_and_eviction(gcc_harness):
    gcc_harness.write_files(BASE_FILES).compile_and_compare("-Iinc")
    objects_directory = Cache(gcc_harness.root).objects_directory
    manifests = list(objects_directory.glob("manifests/*/*"))
    for path in manifests:
        path.write_bytes(path.read_bytes()[:-3])
    assert gcc_harness.compile_and_compare("-Iinc") == HIT
    for path in objects_directory.glob("??/*"):
        path.unlink()
    assert gcc_harness.compile_and_compare("-Iinc") == MISS
    assert gcc_harness.compile_and_compare("-Iinc") == DIRECT_HIT


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_to_headers_and_include_directories(harness, seed):
    rng, directories, names = random.Random(seed), ["p", "q", "p/s", "."], ["x.h", "y.h", "s/z.h"]

    def generate_header(number, candidates):
        name = rng.choice([*candidates, f"../{candidates[0]}"]) if candidates else "stddef.h"
        spelling = rng.choice([f"<{name}>", f'"{name}"'])
        pragma_line = rng.choice(["#pragma once\n", ""])
        return f"{pragma_line}#if __has_include({spelling})\n#include {spelling}\n#endif\n{number},"

    include_blocks = (f'#if __has_include("{n}")\n#include "{n}"\n#endif\n' for n in names[:2])
    main_source = f"#include <stddef.h>\nint all[] = {{0,\n{''.join(include_blocks)}}};"
    options, direct_hit_count = "-Ip -Iq", 0
    for variant in "ab":
        harness.write_files({"main.c": main_source, "p/s/keep": "", "q/keep": ""}, variant)
    for number in range(40):
        if (random_value := rng.random()) < 0.2:
            flags = ["-I", "-I{src}/", "-isystem", "-iquote", "-idirafter"]
            options = " ".join(rng.choice(flags) + path for path in rng.sample(directories, 3))
        elif random_value < 0.7:
            index = rng.randrange(3)
            content = generate_header(number, names[index + 1 :]) if rng.random() < 0.7 else None
            change = {str(Path(rng.choice(directories), names[index])): content}
            for variant in rng.choice(["a", "b", "ab", "ab"]):
                harness.write_files(change, variant)
        direct_hit_count += (
            harness.compile_and_compare(options, variant=rng.choice("ab")) == DIRECT_HIT
        )
    assert direct_hit_count > 5
