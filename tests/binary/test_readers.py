"""Compare the binary readers with the reference tools for each format."""

import json
import re
import struct
import subprocess

import pytest
import zstandard
from elftools.elf.elffile import ELFFile
from support import conda_tools
from support.binary_factory import KERNEL_SOURCE, MODULE_SOURCE, PLAIN_SOURCE, create_tar_bytes
from support.projects import run_manybuild

from manybuild.binary import artifact, cxx_abi
from manybuild.verify import compatibility


def read_single_binary(path):
    (binary,) = artifact.read_artifact(path, with_symbols=True).binaries
    return binary


def list_cuobjdump_archs(path):
    listing = subprocess.check_output([conda_tools.get_cuobjdump_path(), path], text=True)
    entries = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", listing)
    return {f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in entries}


@pytest.mark.parametrize(
    ("cuda", "compression", "gpu_archs"),
    [
        ("12.4", "-Xfatbin=-compress-all", ["sm_52", "sm_90a", "compute_52"]),
        ("12.8", "--no-compress", ["sm_80", "sm_100a", "compute_80"]),
        ("13.0", "-Xfatbin=-compress-all", ["sm_90a", "sm_120f", "compute_120f"]),
    ],
)
def test_nvidia_archs_match_cuobjdump(binary_factory, cuda, compression, gpu_archs):
    options = [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in gpu_archs]
    library = binary_factory.link_cuda_library(compression, *options, cuda=cuda)
    binary = read_single_binary(library)
    assert binary.gpu_archs == gpu_archs
    assert set(gpu_archs) == list_cuobjdump_archs(library)
    assert binary.cuda_versions == (cuda,)
    with library.open("rb") as file:
        section_size = ELFFile(file).get_section_by_name(".nv_fatbin")["sh_size"]
    assert sum(code.size for code in binary.gpu_code) == section_size - 16  # One fatbin's header.


def test_gpu_code_in_static_library_and_standalone_files(binary_factory):
    relocatable = binary_factory.compile_cuda("-rdc=true", "-gencode=arch=compute_80,code=sm_80")
    library = read_single_binary(
        binary_factory.create_static_library(
            binary_factory.compile_source(name="plain.o"), relocatable
        )
    )
    assert (library.kind, library.gpu_archs) == ("static library", ["sm_80"])
    assert "answer" in library.symbols.exported
    standalone_files = {
        ("a.cubin", "12.4", "sm_90a"): ["sm_90a"],
        ("a.cubin", "13.0", "sm_100a"): ["sm_100a"],
        ("a.ptx", "13.0", "compute_90"): ["compute_90"],
        ("a.fatbin", "13.0", "compute_90"): ["compute_90"],
    }
    for (name, cuda, arch), gpu_archs in standalone_files.items():
        binary = read_single_binary(
            binary_factory.compile_cuda(f"-arch={arch}", cuda=cuda, name=name)
        )
        assert (binary.kind, binary.gpu_archs, binary.cuda_versions) == (
            "gpu code",
            gpu_archs,
            (cuda,),
        )


def test_amd_archs_from_hipcc(binary_factory, rocm, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    source = binary_factory.write_file(
        "kernel.cu", f"#include <hip/hip_runtime.h>\n{KERNEL_SOURCE}"
    )
    arch_options = ["--offload-arch=gfx906", "--offload-arch=gfx90a:xnack+"]
    subprocess.run(["hipcc", *arch_options, "-fPIC", "-c", source, "-o", f"{source}.o"], check=True)
    library = binary_factory.compile_source("", f"{source}.o")
    assert read_single_binary(library).gpu_archs == ["gfx906", "gfx90a"]

    content = library.read_bytes()
    bundle_offset = content.index(b"__CLANG_OFFLOAD_BUNDLE__")
    entry_offset = content.index(b"hipv4-amdgcn-amd-amdhsa--gfx906") - 24
    offset, size = struct.unpack_from("<QQ", content, entry_offset)
    code_object = read_single_binary(
        binary_factory.write_file("a.hsaco", content[bundle_offset + offset :][:size])
    )
    assert code_object.gpu_code == read_single_binary(library).gpu_code[:1]


def test_concatenated_compressed_amd_bundles(binary_factory):
    bundler = conda_tools.install_conda_packages("clang-tools 19.*") / "bin/clang-offload-bundler"
    bundles = []
    for target in ("gfx942", "gfx1100"):
        output, code = (
            binary_factory.create_path("bundle"),
            binary_factory.write_file("code", bytes(range(256)) * 20),
        )
        targets_option = f"-targets=host-x86_64-unknown-linux-gnu,hipv4-amdgcn-amd-amdhsa--{target}"
        files = ["-input=/dev/null", f"-input={code}", f"-output={output}"]
        subprocess.run([bundler, "-type=o", "-compress", targets_option, *files], check=True)
        bundles.append(output.read_bytes())
    assert bundles[0].startswith(b"CCOB")
    concatenated_file = binary_factory.write_file(
        "a.hipfb", bundles[0].ljust(4096, b"\0") + bundles[1]
    )
    assert read_single_binary(concatenated_file).gpu_archs == ["gfx942", "gfx1100"]


@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_symbols_match_pyelftools_without_section_table(binary_factory, hash_style):
    source = 'extern "C" int absent(); std::string f(std::string s) { return s + char(absent()); }'
    library = binary_factory.compile_cxx(
        source, "cxx11", f"-Wl,--hash-style={hash_style},-rpath,$ORIGIN/a:/b"
    )
    with library.open("rb") as file:
        table = list(ELFFile(file).get_section_by_name(".dynsym").iter_symbols())[1:]
    undefined = [symbol for symbol in table if symbol["st_shndx"] == "SHN_UNDEF"]
    expected_imports = {s.name for s in undefined if s["st_info"]["bind"] == "STB_GLOBAL"}
    stripped = bytearray(library.read_bytes())
    stripped[40:48], stripped[60:64] = bytes(8), bytes(4)
    for binary in (
        read_single_binary(library),
        read_single_binary(binary_factory.write_file("stripped.so", bytes(stripped))),
    ):
        assert set(binary.symbols.imported) == expected_imports
        assert binary.symbols.exported == {s.name for s in table if s not in undefined}
        assert binary.symbols.imported["absent"] == ""
        assert binary.symbols.imported["__gxx_personality_v0"] == "libstdc++.so.6"
        assert (binary.rpaths, binary.min_glibcxx) == (("$ORIGIN/a", "/b"), "3.4.21")


@pytest.mark.parametrize(
    ("symbol", "abi"),
    [
        ("_Z5greetSs", "pre-cxx11"),
        ("_ZN3c105ErrorC1ENS_14SourceLocationESs", "pre-cxx11"),
        ("_Z1fILi3EEvRKSs", "pre-cxx11"),
        ("_Z4sortRSt4listIiSaIiEE", "pre-cxx11"),
        ("_Z4nameB5cxx11v", "cxx11"),
        ("_ZN3net5isSslEi", None),
        ("_ZN4SbomC2ERKS_", None),
        ("SsInit", None),
    ],
)
def test_abi_detected_from_mangled_name(symbol, abi):
    assert cxx_abi.get_symbol_abi(symbol) == abi


def test_all_archive_formats_yield_same_binary(binary_factory):
    files = {
        "lib/tiny.so": binary_factory.compile_source(MODULE_SOURCE),
        "share/notes.txt": "plain text",
    }
    files_with_symlink = files | {"lib/alias.so": ("tiny.so",)}
    kind_by_path = {
        binary_factory.create_wheel(files): "wheel",
        binary_factory.create_conda_package(files): "conda",
        binary_factory.create_conda_package(files, suffix=".tar.bz2"): "conda",
        binary_factory.create_zip("a.zip", files): "archive",
        binary_factory.write_file(
            "a.tar.zst", zstandard.compress(create_tar_bytes(files_with_symlink))
        ): "archive",
        **{
            binary_factory.write_file(
                f"a.{m}", create_tar_bytes(files_with_symlink, f"w:{m}")
            ): "archive"
            for m in ("", "gz", "xz")
        },
    }
    for path, kind in kind_by_path.items():
        parsed_artifact = artifact.read_artifact(path)
        assert parsed_artifact.kind == kind
        assert [(b.path, b.kind, b.arch) for b in parsed_artifact.binaries] == [
            ("lib/tiny.so", "extension", "x86_64")
        ]
        assert {m.path: m.size for m in parsed_artifact.members}["share/notes.txt"] == 10
    assert parsed_artifact.members[-1].link_target == "lib/tiny.so"


@pytest.mark.parametrize(
    ("gpu_archs", "expected_support"),
    [
        (["sm_80"], {"8.0": "native", "8.9": "native"}),
        (
            ["sm_86", "compute_86"],
            {"8.9": "native"} | dict.fromkeys(["9.0", "10.3", "12.0"], "ptx"),
        ),
        (["sm_90a", "compute_90a", "sm_100a"], {"9.0": "native"}),
        (["compute_100f"], {"10.3": "ptx"}),
    ],
)
def test_gpu_support_by_arch(gpu_archs, expected_support):
    gpus = ["7.5", "8.0", "8.9", "9.0", "10.3", "12.0"]
    support_by_gpu = {gpu: compatibility.get_support_level(gpu_archs, gpu) for gpu in gpus}
    assert {
        gpu: support_level for gpu, support_level in support_by_gpu.items() if support_level != "no"
    } == expected_support


@pytest.mark.parametrize(
    ("target", "gpu", "cuda", "expected"),
    [
        ("sm_80", "8.7", "13.1", "no"),
        ("sm_80", "8.7", None, "no"),
        ("sm_80", "8.7", "13.2", "native"),
        ("sm_86", "8.7", "14.0", "native"),
        ("sm_70", "7.2", "12.6", "no"),
        ("sm_87", "8.7", "12.6", "native"),
        ("sm_87", "8.9", "13.2", "no"),
        ("sm_100", "10.1", "13.2", "no"),
        ("sm_101", "11.0", "12.8", "native"),
        ("compute_80", "8.7", "12.6", "ptx"),
    ],
)
def test_integrated_gpus_follow_the_compatibility_table_of_pytorch(target, gpu, cuda, expected):
    assert compatibility.get_support_level([target], gpu, cuda) == expected


def test_inspect_text_and_json_without_execution(binary_factory, tmp_path):
    constructor_source = f"""int creat(const char *, int);
        __attribute__((constructor)) void start(void) {{ creat("{tmp_path}/ran", 0600); }}"""
    kernels = binary_factory.link_cuda_library("-gencode=arch=compute_80,code=[sm_80,compute_80]")
    bundled_library = binary_factory.compile_source(
        PLAIN_SOURCE + constructor_source, name="libz-0123abcd.so.1"
    )
    wheel = binary_factory.create_wheel(
        {"tiny/libtiny.so": kernels, f"tiny.libs/{bundled_library.name}": bundled_library}
    )
    text = run_manybuild("inspect", wheel).stdout
    assert re.search(r"runs on 8\.0 \(A100\), 8\.6 .*\n +JIT-compiles PTX on 9\.0 \(H100", text)
    assert re.search(r"does not run on .*7\.5 \(T4", text)
    assert "for CUDA 12.8, 525.60.13 or later; 570.26 or later to compile its PTX" in text
    assert "runs on RHEL 7, Debian 9, Ubuntu 16.04" in text
    assert re.search(r"Bundles +libz-0123abcd.so.1", text)
    report = json.loads(run_manybuild("inspect", wheel, "--json").stdout)
    first_file = report["files"][0]
    assert (first_file["path"], first_file["gpu_archs"]) == (
        "tiny/libtiny.so",
        ["sm_80", "compute_80"],
    )
    assert (first_file["cxx_abi"], first_file["glibc"]) == ("none", report["runs_on"]["glibc"])
    assert "libc.so.6" in first_file["needed"]
    assert sum(report["space"].values()) == sum(
        m.size for m in artifact.read_artifact(wheel).members
    )
    assert run_manybuild("verify", wheel).returncode == 0
    assert not (tmp_path / "ran").exists()
