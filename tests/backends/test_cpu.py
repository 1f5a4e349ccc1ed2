"""The optimization level, the CPU baseline, and probes of the builder's CPU."""

import json
import platform
import re
import subprocess
from pathlib import Path

import pytest
from support.projects import run_manybuild

from manybuild.binary.instruction_sets import X86_EXTENSIONS
from manybuild.compile import cpu_probes
from manybuild.compile.call_policy import is_named_for_instruction_set

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or " avx2 " not in Path("/proc/cpuinfo").read_text(),
    reason="needs an x86-64 builder with AVX2",
)

AXPY_SOURCE = """
void NAME(float *restrict y, const float *x, int n) {
  for (int i = 0; i < n; i++) y[i] += 3 * x[i];
}
"""
PROBES_CMAKE_LISTS = r"""
cmake_minimum_required(VERSION 3.26)
project(probes VERSION 1.0 LANGUAGES C)
include(CheckCSourceCompiles)
include(CheckCSourceRuns)
set(CMAKE_REQUIRED_FLAGS "-O2 -Wall -Werror")
set(CMAKE_REQUIRED_DEFINITIONS "-DANSWERS=\"${CMAKE_BINARY_DIR}/answers\"")
check_c_source_runs([[
  #include <cpuid.h>
  #include <stdio.h>
  int main(void) {
    unsigned a, b, c, d;
    FILE *file = fopen(ANSWERS, "w");
    __cpuid(1, a, b, c, d);
    fprintf(file, "sse2=%d sse4.2=%d ", !!(d & bit_SSE2), !!(c & bit_SSE4_2));
    __cpuid_count(7, 0, a, b, c, d);
    fprintf(file, "avx2=%d builtin=%d", !!(b & bit_AVX2), !!__builtin_cpu_supports("avx2"));
    fprintf(file, "%d", !!__builtin_cpu_supports("sse4.2"));
    return 0;
  }]] QUERY_RUNS)
file(READ ${CMAKE_BINARY_DIR}/answers answers)
set(CMAKE_REQUIRED_FLAGS -mavx2)
set(simd "#include <immintrin.h>\nint main(void) { __m256i a = _mm256_set1_epi8(1); return 0; }")
check_c_source_compiles("${simd}" SIMD_COMPILES)
check_c_source_runs("${simd}" SIMD_RUNS)
file(READ /proc/cpuinfo cpuinfo)
string(REGEX MATCH " sse4_2| avx2" first_flag "${cpuinfo}")
execute_process(COMMAND grep -qw avx2 /proc/cpuinfo RESULT_VARIABLE grep_status)
message("answers: ${answers} compiles=${SIMD_COMPILES} runs=${SIMD_RUNS} "
  "cpuinfo=${first_flag} grep=${grep_status}")
add_executable(tool tool.c)
install(TARGETS tool)
"""
TOOL_SOURCE = 'int main(void) { return !__builtin_cpu_supports("avx2"); }\n'


def get_evidence_by_cause(variant):
    return {finding["cause"]: finding["evidence"] for finding in variant["findings"]}


def get_instruction_sets(artifact):
    files = json.loads(run_manybuild("inspect", "--json", artifact).stdout)["files"]
    return {Path(file["path"]).name: file["instruction_sets"] for file in files}


def test_cflags_without_opt_level_keep_o3_and_ndebug(project_with_toolchains):
    source = """
        int answer(void) {
        #if defined(__OPTIMIZE__) && defined(NDEBUG)
          return 1;
        #endif
          return 0;
        }
    """
    project_with_toolchains.write_setuptools_project(source).write_config("""
        matrix.flags = ["unset", "g0", "o0"]
        [[rule]]
        when = { flags = "g0" }
        build.env.CFLAGS = "-g0"
        [[rule]]
        when = { flags = "o0" }
        build.env.CFLAGS = "-O0"
    """)
    results = {
        variant["axes"]["flags"]: (
            variant.answer,
            re.findall(r" -O\w*", re.search(r"manybuild: \$ gcc .*", variant.log)[0]),
        )
        for variant in project_with_toolchains.run_build().values()
    }
    assert results == {"unset": (1, [" -O3"]), "g0": (1, [" -O3"]), "o0": (0, [" -O0"])}


def test_cpu_masking_applies_only_to_probes(project_with_toolchains, tmp_path):
    settings = """
        matrix.level = ["default", "v2"]
        [[rule]]
        when = { level = "v2" }
        build.cpu = "x86-64-v2"
        toolchain.compiler = "clang-19"
    """
    project_with_toolchains.write_files(
        {"CMakeLists.txt": PROBES_CMAKE_LISTS, "tool.c": TOOL_SOURCE, "manybuild.toml": settings}
    )
    variants = {
        variant["axes"]["level"]: variant
        for variant in project_with_toolchains.run_build().values()
    }
    probe_results = {cpu: re.search("answers: (.*)", v.log)[1] for cpu, v in variants.items()}
    assert probe_results == {
        "default": "sse2=1 sse4.2=0 avx2=0 builtin=00 compiles=1 runs= cpuinfo= grep=1",
        "v2": "sse2=1 sse4.2=1 avx2=0 builtin=01 compiles=1 runs= cpuinfo= sse4_2 grep=1",
    }
    assert list(get_evidence_by_cause(variants["default"])) == ["cpu-probed"]
    subprocess.run([variants["default"].extract_archive(tmp_path) / "bin/tool"], check=True)


def test_build_cpu_removes_global_options_and_keeps_dispatch(project_with_toolchains):
    command = (
        "cd $MANYBUILD_PREFIX; mkdir lib; S=$MANYBUILD_PROJECT; F='-O3 -fPIC -c'; "
        "$CC $F -mavx2 -mfma $S/global.c; $CC -shared global.o -o lib/libglobal.so; "
        "$CC $F $S/plain.c; $CC $F -mavx2 $S/kernel_avx2.c; "
        "$CC -shared plain.o kernel_avx2.o -o lib/libdispatch.so; rm *.o"
    )
    settings = f"""
        matrix.level = ["default", "v1"]
        package.version = "1.0"
        build.command = "{command}"
        [[rule]]
        when = {{ level = "v1" }}
        build.cpu = "x86-64"
    """
    sources = {f"{n}.c": AXPY_SOURCE.replace("NAME", n) for n in ("global", "plain", "kernel_avx2")}
    project_with_toolchains.write_files(sources | {"manybuild.toml": settings})
    variants = {
        variant["axes"]["level"]: variant
        for variant in project_with_toolchains.run_build().values()
    }
    default_archive, baseline_archive = (
        variants[cpu].get_artifact(".tar.gz") for cpu in ("default", "v1")
    )

    assert "libglobal.so: no source" in get_evidence_by_cause(variants["default"])["cpu-extensions"]
    assert {"avx", "fma"} <= set(get_instruction_sets(default_archive)["libglobal.so"])
    counts = json.loads(Path(f"{default_archive}.manifest.json").read_text())["instruction_sets"]
    assert (counts["avx2"], counts["fma"]) == (2, 1)

    evidence_by_cause = get_evidence_by_cause(variants["v1"])
    assert evidence_by_cause["cpu-options-removed"].startswith("-mavx2 -mfma exceeded")
    assert re.match(r"1 of 3 sources .* avx2\nkernel_avx2.c", evidence_by_cause["cpu-extensions"])
    instruction_sets = get_instruction_sets(baseline_archive)
    assert instruction_sets["libglobal.so"] == []
    assert "avx" in instruction_sets["libdispatch.so"]
    diff_output = run_manybuild("diff", default_archive, baseline_archive).stdout
    assert re.search(r"libglobal.so: instruction sets\n(  - \w+\n)*  - fma\n", diff_output)


@pytest.mark.parametrize("name", ["gemm_avx512f.c", "crc.sse42.c", "dot_fma3.c", "libx_sve.so"])
def test_name_with_instruction_set(name):
    assert is_named_for_instruction_set(name)


@pytest.mark.parametrize("name", ["fmatrix.c", "svector.c", "sserver.c", "simd.c", "simdjson.cpp"])
def test_name_without_instruction_set(name):
    assert not is_named_for_instruction_set(name)


def test_build_in_temporary_directory_is_not_probe(project_with_toolchains):
    script = """
        mkdir $MANYBUILD_PREFIX/lib $TMPDIR/tmpabcd1234
        cd $TMPDIR/tmpabcd1234
        $CC -O3 -fPIC -mavx2 -c $MANYBUILD_PROJECT/axpy.c
        $CC -shared axpy.o -o libaxpy.so
        ar rc libaxpy.a axpy.o
        mv libaxpy.* $MANYBUILD_PREFIX/lib
        rm axpy.o
    """
    settings = 'package.version = "1.0"\nbuild.command = "sh -e build.sh"\nbuild.cpu = "x86-64"'
    files = {
        "axpy.c": AXPY_SOURCE.replace("NAME", "axpy"),
        "build.sh": script,
        "manybuild.toml": settings,
    }
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    variant = project_with_toolchains.write_files(files).build_single_variant()
    assert list(get_evidence_by_cause(variant)) == ["cpu-options-removed"]
    assert get_instruction_sets(variant.get_artifact(".tar.gz"))["libaxpy.so"] == []


def test_shell_removes_the_options_that_the_failed_build_removed(project_with_toolchains):
    script = '$CC -shared -mavx2 simd.c -o "$MANYBUILD_PREFIX/libsimd.so"'
    source = "#ifndef __AVX2__\n#error AVX2 is required\n#endif\n"
    settings = 'package.version = "1.0"\nbuild.command = "sh -e build.sh"\nbuild.cpu = "x86-64"'
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    project_with_toolchains.write_files(
        {"simd.c": source, "build.sh": script, "manybuild.toml": settings}
    )
    assert "AVX2 is required" in project_with_toolchains.build_single_variant(status=1).log
    assert "AVX2 is required" in project_with_toolchains.run_command("shell", "-c", script).stderr


def test_address_sanitizer_runs_with_preloaded_library(tmp_path):
    library, executable = tmp_path / cpu_probes.PRELOAD_NAME, tmp_path / "executable"
    for source, options in [
        (cpu_probes.PRELOAD_SOURCE, ["-shared", "-fPIC", "-o", library]),
        ("int main(void) { return 7; }", ["-fsanitize=address", "-o", executable]),
    ]:
        subprocess.run(["gcc", "-x", "c", "-", *options], input=source, text=True, check=True)
    env = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "detect_leaks=0"}
    assert subprocess.run([executable], env=env, check=False).returncode == 7


def test_ggml_gets_release_defaults(project_with_toolchains):
    # Like ggml, it has no default instruction sets while SOURCE_DATE_EPOCH is set.
    ggml_lists = """
        project("ggml" NONE)
        foreach(name NATIVE AVX2 FMA F16C AVX512)
          option(GGML_${name} "" OFF)
          string(APPEND values " ${name}=${GGML_${name}}")
        endforeach()
        message("values:${values}")
    """
    root_lists = """
        cmake_minimum_required(VERSION 3.14)
        project(top VERSION 1.0 LANGUAGES NONE)
        set(GGML_F16C OFF)
        add_subdirectory(ggml)
    """
    files = {"CMakeLists.txt": root_lists, "ggml/CMakeLists.txt": ggml_lists}
    project_with_toolchains.write_files(
        files | {"manybuild.toml": "build.defines.GGML_FMA = false"}
    )
    log = project_with_toolchains.build_single_variant("--configure-only").log
    assert "values: NATIVE=OFF AVX2=ON FMA=OFF F16C=OFF AVX512=OFF" in log


def test_cpuid_bits_match_compiler_header():
    command = ["gcc", "-dM", "-E", "-include", "cpuid.h", "-x", "c", "/dev/null"]
    macros = subprocess.check_output(command, text=True)
    bits = dict(re.findall(r"#define bit_(\w+) \(1u? << (\d+)\)", macros))
    for extension in X86_EXTENSIONS:
        name = re.sub("[.-]", "_", extension.name).upper().replace("SSE4A", "SSE4a")
        assert int(bits[name]) == extension.bit, extension
