"""Checks that use the record of what a build compiled and linked."""

import pytest
from support.binary_factory import MODULE_SOURCE, PLAIN_SOURCE
from support.projects import MODULE_SOURCE as PYTHON_MODULE

# A backend that runs $SCRIPT, and packs the directory `out` as a wheel with the tag $TAG.
BACKEND_SOURCE = """
import os, subprocess, sysconfig, zipfile
def build_wheel(directory, *arguments):
    os.mkdir("out")
    env = dict(os.environ, CPATH=sysconfig.get_path("include"))
    subprocess.run(["sh", "-ec", os.environ["SCRIPT"]], env=env, check=True)
    tag = os.environ["TAG"] + "-linux_x86_64"
    with zipfile.ZipFile(f"{directory}/tiny-1.0-{tag}.whl", "w") as wheel:
        for name in os.listdir("out"):
            wheel.write(f"out/{name}", name)
        metadata = "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1.0\\n"
        wheel.writestr("tiny-1.0.dist-info/METADATA", metadata)
        wheel.writestr("tiny-1.0.dist-info/WHEEL", f"Wheel-Version: 1.0\\nTag: {tag}\\n")
    return f"tiny-1.0-{tag}.whl"
"""
PYPROJECT = 'build-system = { requires = [], build-backend = "backend", backend-path = ["."] }'
LIMITED_API_FLAG = "-DPy_LIMITED_API=0x030C0000"
LINK_COMMAND = "cc -shared -fPIC -o out/tiny.abi3.so"


@pytest.fixture
def build_scripts(project_with_toolchains):
    """A function that builds one variant for each shell script, and returns their findings."""

    def build_variants(scripts, tag):
        files = {"backend.py": BACKEND_SOURCE, "pyproject.toml": PYPROJECT}
        files |= {
            "module.c": PYTHON_MODULE,
            "core.c": PLAIN_SOURCE,
            "pch.h": "#include <Python.h>\n",
        }
        lines = [f"matrix.script = {list(scripts)}", f'build.env.TAG = "{tag}"']
        lines += ['test.command = "true"']
        for name, script in scripts.items():
            lines += ["[[rule]]", f'when.script = "{name}"', f"build.env.SCRIPT = '{script}'"]
        variants = (
            project_with_toolchains.write_files(files)
            .write_config("\n".join(lines))
            .run_build(status=1)
            .values()
        )
        return {
            variant["axes"]["script"]: (
                variant["status"],
                *(f"{finding['cause']}: {finding['evidence']}" for finding in variant["findings"]),
            )
            for variant in variants
        }

    return build_variants


def test_prebuilt_binary_detection(build_scripts, binary_factory):
    # They have the signature of the variant's compiler.
    library = binary_factory.compile_source(
        "int other(int x) { return x * x; }", name="libother.so"
    )
    extension = binary_factory.compile_source(MODULE_SOURCE, name="tiny.so")
    compile_core = "cc -fPIC -c core.c"
    link_core = "cc -fPIC -shared core.c -o out/libcore.so"
    results = build_scripts(
        {
            "download": f"{link_core}; rm out/*; {compile_core}; cp {library} out",
            "extension": f"{link_core}; cp {extension} out",
            "library": f"{link_core}; cp {library} out",
            "renamed": "cc -c core.c -mno-such-option || true;"
            ' echo "int main() {{ return 0; }}" > main.c;'
            " cc main.c -o tool-1a2b; cp tool-1a2b out/tool",
            "indirect": f"{compile_core}; ld -shared core.o -o out/libcore.so;"
            " ar rc out/libcore.a core.o;"
            " echo -shared -fPIC core.c -O2 -o out/librsp.so > rsp; cc @rsp; strip out/librsp.so;"
            ' echo "int f(int x) {{ return 3 * x; }}" | cc -shared -x c - -o out/libstdin.so',
        },
        "cp312-cp312",
    )
    for name, expected_status, binary in [
        ("download", "failed", "libother.so"),
        ("extension", "failed", "tiny.so"),
        ("library", "built", "libother.so"),
    ]:
        actual_status, finding = results[name]
        assert actual_status == expected_status
        assert finding.startswith(f"prebuilt-binary: the build did not link {binary}, which")
    assert results["indirect"] == results["renamed"] == ("built",)


def test_abi3_wheel_with_full_api_code_fails(build_scripts):
    compile_module = "cc -fPIC -c module.c"
    results = build_scripts(
        {
            "object": f"{compile_module}; {LINK_COMMAND} module.o core.c",
            "onestep": f"{LINK_COMMAND} module.c core.c",
            "archive": f"{compile_module}; ar rc libm2.a module.o;"
            f" {LINK_COMMAND} core.c -L. -Wl,--whole-archive -lm2 -Wl,--no-whole-archive",
            "pch": f"cc -fPIC -c pch.h -o pch.h.gch; {compile_module} -include pch.h;"
            f" {LINK_COMMAND} module.o core.c",
            "unused": f"{compile_module} -o unused.o; cc -shared unused.o -o unused.so;"
            f" {compile_module} {LIMITED_API_FLAG}; {LINK_COMMAND} module.o core.c",
        },
        "cp312-abi3",
    )
    assert results.pop("unused") == ("built",)
    assert {name: result[0] for name, result in results.items()} == dict.fromkeys(results, "failed")
    for name, (_, finding) in results.items():
        sources = "module.c, core.c" if name == "onestep" else "module.c"
        assert finding.startswith("abi3-violation: the artifact targets the stable ABI")
        assert finding.endswith(f"has code from {sources}, compiled without Py_LIMITED_API")
