"""Log formats, and sample messages of tools that cannot run in the test environment."""

import gzip
import io
import json
import string
import subprocess
import sys
import time
import tomllib
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.log_formats import diagnose_text, generate_harmless_lines
from support.projects import run_manybuild

from manybuild.diagnose import rule_database, scanner
from manybuild.diagnose.analyze import diagnose_log

MISSING_HEADER_LINE = "a.c:1:10: fatal error: zlib.h: No such file or directory\n"
MAKE_FAILURE_LINE = "make: *** [Makefile:2: a.o] Error 1\n"


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("header-missing", "1>a.cpp(3): fatal error C1083: Cannot open include file: 'z.h': No"),
        ("link-library-missing", "LINK : fatal error LNK1181: cannot open input file 'z.lib'"),
        ("out-of-memory", "a.cpp(9) : fatal error C1060: compiler is out of heap space"),
        ("cxx-standard", "a.cpp(2,6): error C2039: 'optional': is not a member of 'std'"),
        ("source-error", "a.cpp(2,6): error C2065: 'y': undeclared identifier"),
        ("warnings-as-errors", "a.cpp(2): error C2220: the following warning is treated as"),
        ("build-tool-missing", "error: Microsoft Visual C++ 14.0 or greater is required."),
        ("cuda-arch-missing", "RuntimeError: CUDA error: no kernel image is available"),
        ("framework-abi-mismatch", "ValueError: numpy.dtype size changed, may indicate"),
        ("header-missing", "a.c:1:10: 致命错误：zlib.h：没有那个文件或目录"),  # noqa: RUF001
        ("header-missing", "a.c:1:10: erreur fatale: z.h : Aucun fichier ou dossier de ce type"),
        ("build-tool-missing", "CMake Error: CMAKE_C_COMPILER not set, after EnableLanguage"),
        ("libstdcxx-too-old", "ImportError: a.so: undefined symbol: _ZNSt7__cxx114listIiE4sizeEv"),
        ("unresolved-symbol", "ImportError: a.so: undefined symbol: THPDtypeType"),
        ("unresolved-symbol", "ld.lld: error: undefined reference: blur_rows"),
        ("unresolved-symbol", "ImportError: a.so: symbol f version Z_2 not defined in file z.so"),
        ("libstdcxx-too-old", "a.so: symbol f version GLIBCXX_3.4.21 not defined in file z.so"),
        ("unknown", "/opt/a.so: ELF load command address/offset not properly aligned"),
        ("module-missing", "ImportError: cannot import name '_kernels' from 'blur'"),
        ("permission-denied", "error: could not create '/opt/blur': Operation not permitted"),
        ("unknown", "error: cannot mount /mnt/blur: Operation not permitted"),
        ("dependency-version", 'a.c:2:2: error: #error "libpng has to be at least 1.6.0"'),
        ("source-error", 'a.c:2:2: error: #error "TILE has to be at least 16"'),
        (
            "build-dependency-missing",
            "CMake Error at CMakeLists.txt:3 (find_package):\n"
            '  Could not find a package configuration file provided by "Blur" (requested\n'
            "  version 2.1) with any of the following names:",
        ),
        (
            "dependency-version",
            "CMake Error at CMakeLists.txt:3 (find_package):\n"
            '  Could not find a configuration file for package "Blur" that is compatible\n'
            '  with requested version "2.1".',
        ),
        (
            "build-dependency-missing",
            "CMake Error at CMakeLists.txt:3 (find_package):\n"
            "  Could not find module FindBlur.cmake or a configuration file for package",
        ),
        (
            "build-tool-version",
            "+CMake Error at CMakeLists.txt:1 (cmake_minimum_required):\n"
            "+  CMake 9.1 or higher is required.",
        ),
        ("header-missing", "+ echo No space left on device\n" + MISSING_HEADER_LINE),
        (
            "unknown",
            "ValueError: bad name third_party/blur ERROR: Could not build wheels for blur, "
            "which is required to install pyproject.toml-based projects",
        ),
        ("source-error", "a.c:1:10: Fehler: »y« nicht deklariert"),
        ("out-of-memory", "g++: internal compiler error: Killed (program cc1plus)\nPlease submit"),
        (
            "host-compiler-unsupported",
            "/usr/include/c++/11/bits/std_function.h:435:145: error: parameter packs not expanded",
        ),
        (
            "header-missing",
            f"gcc -c a.c {MISSING_HEADER_LINE.strip()} compilation terminated. {MAKE_FAILURE_LINE}",
        ),
        ("unknown", "Traceback (most recent call last):\nIndexError: list index out of range"),
    ],
)  # fmt: skip
def test_cause_of_sample_message(cause, log):
    assert diagnose_text(log)[0].cause == cause


SYNTAX_ERROR_LINE = "b.c:1:1: error: expected ';'\n"
NO_COMPILER_LINE = "CMake Error: CMAKE_C_COMPILER not set, after EnableLanguage\n"
CMAKE_ERROR_PREFIX = "CMake Error at CMakeLists.txt:3 (message):\n  "


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("source-error", "sh: 1: git: not found\n" + SYNTAX_ERROR_LINE + MAKE_FAILURE_LINE),
        ("build-tool-missing", "sh: 1: git: not found\nmake: *** [version] Error 127"),
        (
            "source-error",
            "grep: /usr/include/cudnn.h: No such file or directory\n"
            + SYNTAX_ERROR_LINE + MAKE_FAILURE_LINE,
        ),
        (
            "source-error",
            "web-1  | -- Could NOT find PNG (missing: PNG_LIBRARY)\n"
            + SYNTAX_ERROR_LINE + MAKE_FAILURE_LINE,
        ),
        ("source-error", "# -- Unable to find cudart library.\n# " + SYNTAX_ERROR_LINE),
        ("source-error", 'k.cu(4): error: identifier "__shfl_xor" is undefined'),
        ("unknown", "cc1: internal compiler error: in f\ncommand 'gcc' failed with exit code 4"),
        ("unknown", "g++: error: build/kernels.so: No such file or directory"),
        ("unknown", "nvcc error : 'cicc' died\nfatal error LNK1104: cannot open file 'own.lib'"),
        ("unknown", "CMake Error: Unknown argument --"),
        ("unknown", "clang: error: no such file or directory: 'build/third_party/a/tables.c'"),
        (
            "build-dependency-missing",
            f"./tmpab12cd34/{MISSING_HEADER_LINE}  File 'setup.py'\nImportError: No module named "
            "'numpy'",
        ),
        ("unknown", CMAKE_ERROR_PREFIX + "A build type is required"),
        ("build-tool-missing", CMAKE_ERROR_PREFIX + "Cannot find gn"),
        ("build-tool-missing", CMAKE_ERROR_PREFIX + "The weave executable was not found"),
        (
            "build-tool-version",
            NO_COMPILER_LINE + "CMake Error:\n  The detected version of Ninja (1.2)",
        ),
        ("header-missing", MISSING_HEADER_LINE.replace("zlib.h", "third_party/eigen3/Eigen/Core")),
        ("unresolved-symbol", "ImportError: a.so: undefined symbol: _ZN3own4nameB5cxx11Ev"),
        ("cxx11-abi-mismatch", "ImportError: a.so: undefined symbol: _ZN10tensorflow1fB5cxx11Ev"),
        ("unresolved-symbol", "a.o: undefined reference to `f'\na.o: relocation truncated to fit"),
        (
            "unresolved-symbol",
            "ld: against undefined hidden symbol `f' can not be used when making a shared object",
        ),
        ("glibc-too-old", "error: cannot repair, for the presence of too-recent versioned symbols"),
    ],
)  # fmt: skip
def test_ambiguous_message_not_overclassified(cause, log):
    assert diagnose_text(log)[0].cause == cause


@pytest.mark.parametrize(
    "log",
    [
        "ImportError: a.so: undefined symbol:\n_ZN3c104goneEi",
        "/usr/bin/ld: a.o: undefined reference to\n  `own::f()'",
        "a.c:1:10: fatal error:\nzlib.h: No such file or directory",
        "a.c:1:5: error:\n  unused variable 'x' [-Werror,-Wunused-variable]",
        "ImportError: libown.so.1: cannot open shared\nobject file: No such file or directory",
    ],
)
def test_wrapped_message_equals_unwrapped(log):
    wrapped_finding, unwrapped_finding = (
        diagnose_text(log)[0],
        diagnose_text(" ".join(log.split()))[0],
    )
    assert (wrapped_finding.cause, wrapped_finding.fix) == (
        unwrapped_finding.cause,
        unwrapped_finding.fix,
    )
    assert unwrapped_finding.cause not in ("unknown", "source-error")


ERROR_DIRECTIVE_PREFIX = "a.h:3:2: error: #error "
CMAKE_NOT_FOUND_TEMPLATE = (
    "CMake Error at CMakeLists.txt:9 (find_{}):\n  Could not find X using the following {}"
)
WINERROR_2_MESSAGE = "[WinError 2] The system cannot find the file specified"


@pytest.mark.parametrize(
    ("cause", "log"),
    [
        ("unknown", "error: Illegal instruction detected: Operand has incorrect register class."),
        ("cpu-features", "Illegal instruction (core dumped)"),
        ("cpu-features", "a.c:1:9: error: '__builtin_ia32_pabsb128' needs target feature ssse3"),
        ("rocm-arch", "k.hip:2:3: error: '__builtin_amdgcn_sdot4' needs target feature dot1-insts"),
        ("source-error", "k.hip:2:3: error: '__builtin_amdgcn_sdot4' takes four arguments"),
        ("unresolved-symbol", "DLL load failed: The specified procedure could not be found."),
        ("shared-library-missing", "DLL load failed: The specified module could not be found."),
        ("unknown", "DLL load failed: A DLL initialization routine failed."),
        ("unresolved-symbol", "ImportError: own.so: undefined symbol"),
        (
            "host-compiler-unsupported",
            ERROR_DIRECTIVE_PREFIX + '"This is a too old version of GCC"',
        ),
        ("host-compiler-unsupported", ERROR_DIRECTIVE_PREFIX + '"We need clang 12 or later"'),
        ("dependency-version", ERROR_DIRECTIVE_PREFIX + '"libpng 1.6 or later is needed"'),
        ("cuda-arch-unsupported", ERROR_DIRECTIVE_PREFIX + '"Only for sm_80 or later"'),
        ("link-library-missing", CMAKE_NOT_FOUND_TEMPLATE.format("library", "names: own")),
        ("build-tool-missing", CMAKE_NOT_FOUND_TEMPLATE.format("program", "names: weave")),
        ("header-missing", CMAKE_NOT_FOUND_TEMPLATE.format("path", "files: own/own.h")),
        (
            "build-tool-missing",
            f"Error checking compiler version for cl\nerror: {WINERROR_2_MESSAGE}",
        ),
        (
            "build-tool-missing",
            f"  _winapi.CreateProcess(a,\nFileNotFoundError: {WINERROR_2_MESSAGE}",
        ),
        ("unknown", f"  os.stat(path)\nFileNotFoundError: {WINERROR_2_MESSAGE}"),
        ("build-tool-missing", "sh: weave: command not found\nmake: *** [a.o] Error 255"),
        ("build-tool-missing", CMAKE_ERROR_PREFIX + "On Windows you must use Visual Studio"),
        ("build-tool-version", CMAKE_ERROR_PREFIX + "Only CMake versions below 4 are supported"),
        ("build-tool-version", "ERROR: BUILD:2:1: //:a: no such attribute 'b' in 'cc_test' rule"),
        (
            "cuda-version-mismatch",
            CMAKE_ERROR_PREFIX + "It was compiled with CUDA 12.1: use the same version",
        ),
        ("header-missing", 'hint: This indicates that you need to install what\nprovides "z.h"'),
        ("module-missing", "AttributeError: 'NoneType' object has no attribute 'origin'"),
        ("removed-api", "ImportError: cannot import name 'packaging' from 'pkg_resources'"),
        ("gpu-code-missing", "AttributeError: module 'torch._C' has no attribute '_cuda_init'"),
        ("unknown", "python: can't open file 'generate.py': [Errno 2] No such file or directory"),
    ],
)  # fmt: skip
def test_similar_messages_distinguished(cause, log):
    assert diagnose_text(log)[0].cause == cause


@pytest.mark.parametrize(
    ("source", "header", "cause"),
    [
        ("draw.cu", "glm/glm.hpp", "submodule-missing"),
        ("draw.cpp", "glm/glm.hpp", "header-missing"),
        ("draw.cu", "Eigen/Core", "header-missing"),
    ],
)
def test_vendored_header_suggests_submodules(source, header, cause):
    log = f"{source}:1:10: fatal error: {header}: No such file or directory\n"
    for finding in (diagnose_text(log)[0], diagnose_text("manybuild: step build\n" + log)[0]):
        assert finding.cause == cause
        assert "git submodule update" in finding.fix


@pytest.mark.parametrize(
    ("fallback", "cause", "expected_evidence"),
    [
        ("raise", "network-failure", "404"),
        ("raise OSError('Failed to download it')", "network-failure", "Failed to download"),
        ("raise RuntimeError('No kernel was generated')", "unknown", "No kernel"),
        ("raise OSError('CUDA_HOME is not set')", "cuda-toolkit-missing", "CUDA_HOME"),
    ],
)
def test_handled_download_error_is_not_root_cause(fallback, cause, expected_evidence):
    script = (
        "from urllib.error import HTTPError\n"
        "try: raise HTTPError('own.whl', 404, 'Not Found', None, None)\n"
        f"except HTTPError: {fallback}"
    )
    result = subprocess.run([sys.executable, "-Ic", script], capture_output=True, text=True)
    (finding,) = diagnose_text(result.stderr)
    assert finding.cause == cause
    assert expected_evidence in finding.evidence


def test_quoted_printable_line_is_joined():
    line = "a/long/way/down/in/the/tree.c:1:5: error: unused variable 'counter' [-Werror,-Wunused]"
    assert diagnose_text(f"{line[:73]}=\n{line[73:]}") == diagnose_text(line)


def test_repeated_error_gives_one_finding():
    (finding,) = diagnose_text((MISSING_HEADER_LINE + MAKE_FAILURE_LINE) * 50)
    assert (finding.line, finding.evidence.count("zlib.h")) == (1, 1)
    assert "line 99" in finding.evidence


def test_configuration_fix_only_for_manybuild_log():
    assert "CPATH" in diagnose_text(MISSING_HEADER_LINE)[0].fix
    assert (
        "toolchain.packages"
        in diagnose_text("manybuild: step build\n" + MISSING_HEADER_LINE)[0].fix
    )


def test_non_fatal_error_is_not_root_cause():
    log = (
        MISSING_HEADER_LINE
        + "running build_ext\nb.c:1:1: error: expected ';'\n"
        + MAKE_FAILURE_LINE
    )
    assert [(finding.cause, finding.line) for finding in diagnose_text(log)] == [
        ("source-error", 3)
    ]


def test_fatal_unknown_error_outranks_non_fatal_known_error():
    log = MISSING_HEADER_LINE + "copying a file\n" * 200 + "ValueError: not on Tuesdays\n"
    assert (diagnose_text(log)[0].cause, diagnose_text(log)[0].line) == ("unknown", 202)


def test_successful_retry_clears_failure_unless_job_failed():
    assert not diagnose_text(
        MISSING_HEADER_LINE + MAKE_FAILURE_LINE + "Successfully installed a-1\n"
    )
    assert diagnose_text(
        MISSING_HEADER_LINE + "##[error]Process completed\nSuccessfully installed a-1\n"
    )


@pytest.mark.parametrize(
    "offset", [-scanner.MARGIN_BYTES - 30, -scanner.MARGIN_BYTES, -30, 0, scanner.CHUNK_BYTES - 30]
)
def test_line_matched_across_chunk_boundary(offset):
    line_count, remainder = divmod(scanner.CHUNK_BYTES + offset, 50)
    log = (
        ("x" * 49 + "\n") * line_count
        + "y" * remainder
        + "\n"
        + MISSING_HEADER_LINE
        + "z\n" * scanner.CHUNK_BYTES
    )
    (finding,) = diagnose_text(log)
    assert finding.evidence == f"{line_count + 2}: {MISSING_HEADER_LINE.strip()}"


def test_fatal_error_found_after_many_identical_probes():
    probes = MISSING_HEADER_LINE.replace("a.c", "conftest.c") * 30_000
    (finding,) = diagnose_text(
        probes + MISSING_HEADER_LINE + MAKE_FAILURE_LINE + "cleaning up\n" * 200_000
    )
    assert finding.line == 30_001


@pytest.mark.parametrize(
    ("line", "cause"),
    [("cc1: No space left on device", "disk-full"), (MISSING_HEADER_LINE, "source-error")],
)
def test_only_decisive_error_matched_in_error_burst(line, cause):
    error_burst = "".join(f"op_{n}.cpp:1:7: error: no matching function\n" for n in range(20_000))
    actual_findings = diagnose_text(f"{error_burst}{line.strip()}\n{error_burst}")
    assert (actual_findings[0].cause, actual_findings[0].line) == (
        cause,
        20_001 if cause == "disk-full" else 1,
    )


def test_summary_line_evidence_includes_message():
    log = "gcc -o a a.o\nld: pointer not aligned\n\nclang: error: linker command failed with exit"
    (finding,) = diagnose_text(log)
    assert (finding.cause, finding.line) == ("unknown", 4)
    assert "2: ld: pointer not aligned\n4: clang" in finding.evidence


@pytest.mark.parametrize("unit", [b"x", b"error: ", b"\x1b[", b"a.c: No such file or directory "])
def test_very_long_line_scanned_quickly(unit):
    stream = io.BytesIO(unit * (8_000_000 // len(unit)) + b"\nld: cannot find -lz\n")
    start_time = time.process_time()
    assert diagnose_log(stream)[0].cause == "link-library-missing"
    assert time.process_time() - start_time < 5


def test_memory_independent_of_log_size():
    stream = io.BytesIO(
        b"[1/2] gcc -c some/file.c -o some/file.o\n" * 1_000_000 + MISSING_HEADER_LINE.encode()
    )
    tracemalloc.start()
    (finding,) = diagnose_log(stream)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert finding.line == 1_000_001
    assert peak_bytes < 8 << 20


@settings(max_examples=15)
@given(
    st.lists(
        st.binary(max_size=30)
        | st.sampled_from([MISSING_HEADER_LINE.encode(), b"\n", b"error: {x}"])
    )
)
def test_finding_lines_in_range_for_arbitrary_bytes(parts):
    log = b"".join(parts)
    assert all(1 <= f.line <= log.count(b"\n") + 1 for f in diagnose_log(io.BytesIO(log)))


def test_benign_lines_give_no_finding():
    assert diagnose_text(generate_harmless_lines(500)) == []


@pytest.mark.parametrize(
    "encode", [lambda t: gzip.compress(t.encode()), lambda t: t.encode("utf-16")]
)
def test_cli_reads_gzip_and_utf16_from_stdin(encode):
    command = [sys.executable, "-m", "manybuild", "diagnose", "-", "--json"]
    output = subprocess.check_output(
        command, input=encode("één\r\n" * 99_999 + MISSING_HEADER_LINE)
    )
    (finding,) = json.loads(output)["findings"]
    assert (finding["cause"], finding["line"]) == ("header-missing", 100_000)


def test_missing_log_is_usage_error(tmp_path):
    assert run_manybuild("diagnose", tmp_path / "absent.log").returncode == 2


def test_pip_shim_source_is_not_an_error():
    script = '"ERROR: Can not execute `setup.py` since setuptools is not available in "\n'
    assert [finding.cause for finding in diagnose_text("KeyError: 7\n" + script)] == ["unknown"]


def test_every_rule_file_is_loaded():
    topics = {
        path.stem
        for path in rule_database.RULES_DIRECTORY.glob("*.toml")
        if "rule" in tomllib.loads(path.read_text())
    }
    assert sorted(topics) == sorted(rule_database.RULE_TOPICS)


def test_rules_are_well_formed():
    rules, default_fixes = rule_database.load_rules(), rule_database.load_default_fixes()
    page = (Path(__file__).parents[2] / "docs/failures.md").read_text()
    assert {rule.cause for rule in rules} == set(default_fixes)
    for rule in [*rules, *rule_database.load_message_rules()]:
        default_fix = default_fixes[rule.cause]
        assert f"`{rule.cause}`" in page
        texts = [rule.fix or default_fix.fix, rule.config_fix or rule.fix or default_fix.config_fix]
        placeholders = {
            part[1] for text in texts for part in string.Formatter().parse(text) if part[1]
        }
        placeholders = {"subject" if name == "quoted_subject" else name for name in placeholders}
        for pattern in rule_database.list_rule_patterns(rule):
            assert (
                isinstance(rule, rule_database.MessageRule)
                or len(rule_database.get_required_literal(pattern)) >= 5
            ), pattern
            groups = {
                g
                for p in (pattern, rule.context)
                for g in rule_database.compile_pattern(p).groupindex
            }
            assert placeholders | {"subject" for _ in rule.subject + rule.not_subject} <= groups, (
                pattern
            )
        conditions = (
            rule.subject,
            rule.not_subject,
            rule.line,
            rule.context,
            rule.not_context,
            rule.followed_by,
        )
        assert all(map(rule_database.compile_pattern, conditions))
