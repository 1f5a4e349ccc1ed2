"""With real compilers: objects are shared between variants, and are never stale."""

import re
import subprocess

import zstandard


def count_compiles(variants, name):
    pattern = rf"manybuild: compiled \S*{re.escape(name)}\n"
    return sum(len(re.findall(pattern, variant.log)) for variant in variants.values())


def test_source_compiled_once_per_relevant_axis_value(project_with_toolchains):
    project_with_toolchains.write_setuptools_project()
    config = """
        matrix.mode = ["a", "b"]
        build.env.CPPFLAGS = "-DUNUSED_{mode}"
    """
    variants = project_with_toolchains.write_config(config, python=["3.11", "3.14t"]).run_build()
    assert {variant.answer for variant in variants.values()} == {42}
    assert (count_compiles(variants, "core.c"), count_compiles(variants, "module.c")) == (1, 2)
    assert "cp314-cp314t" in variants["cp314t-a"].wheel.name


def test_new_header_triggers_recompile(project_with_toolchains):
    source = """
        #include <value.h>
        #if __has_include(<extra.h>)
        #define EXTRA 100
        #else
        #define EXTRA 0
        #endif
        int answer(void) { return VALUE + EXTRA; }
    """
    project_with_toolchains.write_setuptools_project(
        source, extension='include_dirs=["first", "second"]'
    ).write_config()
    for new_files, expected_answer in [
        ({"second/value.h": "#define VALUE 1\n"}, 1),
        ({"first/value.h": "#define VALUE 2\n"}, 2),
        ({"first/extra.h": ""}, 102),
    ]:
        variant = project_with_toolchains.write_files(new_files).build_single_variant()
        assert variant.answer == expected_answer


def test_assembler_input_change_triggers_recompile(project_with_toolchains):
    source = r"""
        __asm__(".section .rodata\nblob: .incbin \"blob.txt\"\n.text");
        extern const char blob[] __attribute__((visibility("hidden")));
        int answer(void) { return blob[0] - '0'; }
    """
    project_with_toolchains.write_setuptools_project(source).write_config()
    assert project_with_toolchains.write_files({"blob.txt": "1"}).build_single_variant().answer == 1
    assert project_with_toolchains.write_files({"blob.txt": "2"}).build_single_variant().answer == 2


def test_cache_hit_replays_warnings(project_with_toolchains):
    project_with_toolchains.write_setuptools_project("int answer(void) { int idle; return 1; }\n")
    variants = project_with_toolchains.write_config(python=["3.11", "3.12"]).run_build()
    assert count_compiles(variants, "core.c") == 1
    assert all("unused variable" in variant.log for variant in variants.values())


def test_march_native_replaced_with_baseline(project_with_toolchains):
    source = "int answer(void) {\n#ifdef __SSE4_2__\nreturn 1;\n#endif\nreturn 0; }\n"
    project_with_toolchains.write_setuptools_project(
        source, extension='extra_compile_args=["-march=native"]'
    ).write_config()
    assert project_with_toolchains.build_single_variant().answer == 0


KERNEL_SOURCE = """
#include "values.h"
#if !defined(__CUDA_ARCH__)
extern "C" int answer(void) { return HEADER_HOST + DEFINE_HOST + %(host)d; }
#endif
__global__ void kernel(int *out) {
#if __CUDA_ARCH__ == %(arch)d
  out[0] = HEADER_GPU + DEFINE_GPU + %(gpu)d;
#endif
}
"""
CUDA_LINK_ARGUMENTS = """
    extra_objects=["kernel.o"], libraries=["cudart_static", "stdc++", "rt", "dl", "pthread"]
""".strip()


def test_change_in_single_nvcc_pass_triggers_recompile(project_with_toolchains, tmp_path):
    # The middle architecture is neither the first device pass nor the last.
    base = {"source": 700000, "header": 0, "define": 0}
    values = {"host": dict(base), "gpu": dict(base)}
    # nvcc is called directly, since CMake's detection of CUDA would double the time of each build.
    project_with_toolchains.write_setuptools_project("", extension=CUDA_LINK_ARGUMENTS)

    def build_and_check():
        host, gpu = values["host"], values["gpu"]
        # The header is generated, so only the preprocessor's output can reveal its change.
        header = f"#define HEADER_HOST {host['header']}\\n#define HEADER_GPU {gpu['header']}\\n"
        flags = f"-DDEFINE_HOST={host['define']} -DDEFINE_GPU={gpu['define']}"
        nvcc = f"nvcc {flags} --threads 2 -Xfatbin=-compress=false -Xcompiler=-fPIC -c kernel.cu"
        kernel = KERNEL_SOURCE % {"host": host["source"], "gpu": gpu["source"], "arch": 800}
        project_with_toolchains.write_files({"kernel.cu": kernel}).write_config(f"""
            matrix.accel = ["cuda-12.8"]
            build.gpu-archs = ["7.5", "8.0+PTX", "9.0"]
            build.before = "printf '{header}' > values.h && {nvcc} -o kernel.o"
        """)
        variant = project_with_toolchains.build_single_variant()
        assert re.search(r"manybuild: compiled \S*kernel.cu", variant.log)
        assert variant.answer == sum(host.values()), values
        ptx = subprocess.check_output(
            ["grep", "-aoE", r"mov.[ub]32\s+%r[0-9]+, 7[0-9]{5}", variant.extract_binary(tmp_path)]
        )
        assert int(ptx.split()[-1]) == sum(gpu.values()), values

    build_and_check()
    for side in values:
        for kind, amount in [("source", 1), ("header", 20), ("define", 300)]:
            values[side][kind] += amount
            build_and_check()


def test_verify_cache_reports_mismatched_source(project_with_toolchains, tmp_path):
    env = {"MANYBUILD_OBJECT_CACHE": str(tmp_path)}
    project_with_toolchains.write_setuptools_project(
        'const char *text = "original"; int answer(void) { return *text; }\n'
    )
    project_with_toolchains.write_config().build_single_variant(env=env)
    verified_variant = project_with_toolchains.build_single_variant("--verify-cache", env=env)
    assert verified_variant["status"] == "built"
    assert verified_variant.log.count("manybuild: verified") == 2

    for path in tmp_path.glob("objects/??/*"):
        content = zstandard.decompress(path.read_bytes())
        path.write_bytes(zstandard.compress(content.replace(b"original", b"tampered")))
    failed_variant = project_with_toolchains.build_single_variant(
        "--verify-cache", env=env, status=1
    )
    assert failed_variant["findings"][0]["cause"] == "cache-mismatch"
    assert failed_variant["error"].endswith("a new compile of core.c")
    assert project_with_toolchains.build_single_variant(env=env).answer == ord("o")


def test_profile_reports_uncached_reason(project_with_toolchains):
    project_with_toolchains.write_setuptools_project(
        extension='extra_compile_args=["-fstack-usage"]'
    ).write_config()
    result = project_with_toolchains.run_command("build", "--profile")
    assert re.search(r"core.c.* the option -fstack-usage is not known to be safe", result.stderr)
