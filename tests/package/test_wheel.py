import base64
import csv
import hashlib
import json
import re
import subprocess

import pytest
from support import conda_tools

from manybuild.binary import elf
from manybuild.package.wheel_file import is_wheel_compatible


@pytest.mark.parametrize(
    ("tags", "compatible_pythons"),
    [
        ("py3-none", ["3.11", "3.13", "3.13t"]),
        ("cp312-abi3", ["3.13"]),
        ("cp313-cp313", ["3.13"]),
        ("cp313-cp313t", ["3.13t"]),
    ],
)
def test_wheel_python_compatibility(tags, compatible_pythons):
    name = f"a-1-{tags}-linux_x86_64.whl"
    assert [
        python for python in ("3.11", "3.13", "3.13t") if is_wheel_compatible(name, python)
    ] == compatible_pythons


def test_label_consistent_in_file_name_and_metadata(project_with_toolchains):
    project_with_toolchains.write_setuptools_project(setup='scripts=["tool"]').write_files(
        {"tool": "#!python\n"}
    ).write_config("""
        matrix.blas = ["plain", "Open-BLAS", "mkl"]
        package.default.blas = "plain"
        rule = [{ when.blas = "mkl", package.naming = "suffix" }]
    """)
    expected = [("tiny", "1.0"), ("tiny", "1.0+open.blas"), ("tiny-mkl", "1.0")]
    for variant, (name, version) in zip(
        project_with_toolchains.run_build().values(), expected, strict=True
    ):
        stem, members = f"{name.replace('-', '_')}-{version}", variant.read_wheel_members()
        assert variant.wheel.name == f"{stem}-cp312-cp312-manylinux_2_28_x86_64.whl"
        assert f"{stem}.data/scripts/tool" in members
        assert (
            f"Name: {name}\nVersion: {version}\n".encode() in members[f"{stem}.dist-info/METADATA"]
        )
        assert b"Tag: cp312-cp312-manylinux_2_28_x86_64" in members[f"{stem}.dist-info/WHEEL"]
        record = members.pop(f"{stem}.dist-info/RECORD").decode().splitlines()
        assert {path: digest for path, digest, _ in csv.reader(record) if digest} == {
            path: "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()[:-1]
            for path, data in members.items()
        }


def test_libraries_bundled_and_cache_paths_removed(project_with_toolchains, toolchains, tmp_path):
    source = """
        #include <omp.h>
        #include <xxhash.h>
        const char *file = __FILE__;
        int answer(void) { return omp_get_max_threads() > 0 && XXH_versionNumber() > 0; }
    """
    options = """libraries=["xxhash"], extra_compile_args=["-g", "-fopenmp"],
        extra_link_args=["-fopenmp"], runtime_library_dirs=[__import__("os").getcwd()]"""
    project_with_toolchains.write_setuptools_project(source, extension=options.replace("\n", ""))
    variant = project_with_toolchains.write_config(
        'toolchain.packages = ["xxhash"]\npackage.debug-symbols = "keep"'
    ).build_single_variant()
    members = variant.read_wheel_members()
    assert variant.answer == 1
    assert sorted(re.findall(r"tiny\.libs/(\w+)-", " ".join(members))) == ["libgomp", "libxxhash"]
    sbom = json.loads(members["tiny-1.0.dist-info/sboms/manybuild.cdx.json"])
    assert sorted(component["name"] for component in sbom["components"]) == ["libgomp", "xxhash"]
    assert any("licenses/bundled/xxhash/" in name for name in members)
    assert [name for name, data in members.items() if bytes(toolchains) in data] == []
    binary = tmp_path / "tiny.so"
    binary.write_bytes(members["tiny.cpython-312-x86_64-linux-gnu.so"])
    assert elf.read_dynamic_section(binary).rpaths == ["$ORIGIN/tiny.libs"]


def test_direct_nvcc_gets_gpu_archs_and_driver_not_bundled(project_with_toolchains, tmp_path):
    source = "#include <cuda.h>\nint answer(void) { return cuInit(0); }\n"
    options = """libraries=["cuda", "cudart"], extra_objects=["kernel.o"],
        include_dirs=[__import__("os").environ["CUDA_HOME"] + "/include"]"""
    project_with_toolchains.write_setuptools_project(source, extension=options.replace("\n", ""))
    project_with_toolchains.write_files(
        {"kernel.cu": "__global__ void kernel(int *out) { *out = 1; }\n"}
    ).write_config("""
        matrix.accel = ["cuda-12.4"]
        build.gpu-archs = ["7.0", "9.0+PTX"]
        build.before = '''
            test -f "$CUDA_HOME/lib64/stubs/libcuda.so"
            test "$TORCH_CUDA_ARCH_LIST" = "7.0;9.0+PTX"
            nvcc -Xcompiler -fPIC -c kernel.cu
        '''
        test.command = "true"
    """)
    variant = project_with_toolchains.build_single_variant()
    assert not [name for name in variant.read_wheel_members() if "libcuda" in name]
    command = [conda_tools.get_cuobjdump_path(), "-lelf", "-lptx", variant.extract_binary(tmp_path)]
    code_names = re.findall(r"sm_\d+\.\w+", subprocess.check_output(command, text=True))
    assert set(code_names) == {"sm_70.cubin", "sm_90.cubin", "sm_90.ptx"}
