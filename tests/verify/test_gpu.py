import pytest
from support.binary_factory import PLAIN_SOURCE, list_finding_causes, verify_artifact
from support.projects import run_manybuild

from manybuild.binary import artifact
from manybuild.verify import compatibility, expectations
from manybuild.verify.description import DeclaredMetadata

CUDA_SETTINGS = 'matrix.accel = ["cuda-12.8"]\nbuild.gpu-archs = ["8.0", "9.0+PTX"]\n'
CU128_STEM = "tiny-1.0+cu128"


@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [
        ("tiny", "cu128.torch2.9.precxx11", ("cuda", "12", "pre-cxx11")),
        ("tiny", "cu118.torch2.4", ("cuda", "11", "pre-cxx11")),
        ("tiny", "cpu.torch2.6", ("cpu", None, None)),
        ("tiny-rocm6-3-torch2-9", "", ("rocm", None, "cxx11")),
        ("flash-attn", "cu12torch2.8cxx11abifalse", ("cuda", "12", "pre-cxx11")),
        ("cupy-cuda13x", "", ("cuda", "13", None)),
        ("libxgboost", ".cuda129_h1234567_0", ("cuda", "12", None)),
        ("py-cpuinfo", "gabc123", (None, None, None)),
        ("icu12", "", (None, None, None)),
    ],
)
def test_expectations_inferred_from_name(name, label, expected):
    inferred = expectations.infer_expectations_from_name(DeclaredMetadata(name=name, label=label))
    assert (inferred.accel, inferred.cuda_major, inferred.abi) == expected


def test_cuda_variant_without_gpu_code_fails(binary_factory):
    runtime = binary_factory.get_cuda_library_directory() / "libcudart.so.12"
    library = binary_factory.compile_source(PLAIN_SOURCE, runtime, "-Wl,-rpath,$ORIGIN")
    vendor_fatbin = binary_factory.compile_cuda("-arch=sm_80", name="a.fatbin")
    # The kernels of a bundled cuBLAS are not the project's.
    files = {
        "libtiny.so": library,
        runtime.name: runtime,
        "tiny.libs/libcublas.so.12": vendor_fatbin,
    }
    wheel = binary_factory.create_wheel(files, stem=CU128_STEM)
    assert (
        list_finding_causes(wheel)
        == list_finding_causes(wheel, CUDA_SETTINGS)
        == ["gpu-code-missing"]
    )
    assert list_finding_causes(wheel, CUDA_SETTINGS + "verify.gpu-code = false") == []
    assert list_finding_causes(
        binary_factory.create_wheel({"tiny.py": ""}, stem=CU128_STEM, tags="py3-none-any")
    ) == ["gpu-code-missing"]
    assert (
        list_finding_causes(
            binary_factory.create_wheel({"tiny.py": ""}, stem="tiny_cu12-1.0", tags="py3-none-any")
        )
        == []
    )


@pytest.mark.parametrize("library", ["libcublas.so.12", "libnvrtc.so.12"])
def test_linking_cuda_kernel_library_needs_no_gpu_code(binary_factory, library):
    files = {
        "libtiny.so": binary_factory.compile_source(
            PLAIN_SOURCE, binary_factory.compile_source(name=library)
        )
    }
    wheel = binary_factory.create_wheel(files, stem=CU128_STEM, requires=["nvidia-cublas-cu12"])
    assert list_finding_causes(wheel) == list_finding_causes(wheel, CUDA_SETTINGS) == []
    report = verify_artifact(binary_factory.create_wheel(files, stem=CU128_STEM))
    assert report.findings == []
    assert "its users must install the GPU toolkit" in report.warnings[0].evidence


def test_missing_extra_and_mismatched_gpu_archs(binary_factory):
    options = ["-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_90a,code=sm_90a"]
    files = {"tiny/libtiny.so": binary_factory.link_cuda_library(*options)}
    wheel = binary_factory.create_wheel(files, stem=CU128_STEM)
    report = verify_artifact(wheel, CUDA_SETTINGS)
    assert [(f.cause, f.evidence) for f in report.findings] == [
        ("gpu-arch-missing", "tiny/libtiny.so is missing sm_80 compute_90; it has sm_75 sm_90a")
    ]
    assert list_finding_causes(wheel, CUDA_SETTINGS + 'verify.any-gpu-archs = ["libtiny.so"]') == []

    report = verify_artifact(wheel, CUDA_SETTINGS.replace('"8.0", "9.0+PTX"', '"9.0a"'))
    assert report.findings == []
    assert [warning.cause for warning in report.warnings] == ["gpu-arch-extra"]
    assert "architectures sm_75, which" in report.warnings[0].evidence

    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny-1.0+cu130")) == [
        "cuda-version-mismatch"
    ]
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny-1.0+cu126")) == [
        "cuda-version-mismatch"
    ]
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny_cu129-1.0")) == [
        "cuda-version-mismatch"
    ]
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny_cuda120-1.0")) == []
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny-1.0+cpu")) == [
        "accelerator-mismatch"
    ]
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny-1.0+rocm6.3")) == [
        "gpu-code-missing",
        "accelerator-mismatch",
    ]
    assert list_finding_causes(binary_factory.create_conda_package(files, build="cuda130_0")) == [
        "cuda-version-mismatch"
    ]


def test_unexpected_cuda_runtime_dependency_fails(binary_factory):
    library = binary_factory.compile_source(
        PLAIN_SOURCE, binary_factory.get_cuda_library_directory("13.0") / "libcudart.so.13"
    )
    options = {"files": {"libtiny.so": library}, "requires": ["nvidia-cuda-runtime"]}
    cpu_wheel = binary_factory.create_wheel(stem="tiny-1.0+cpu", **options)
    assert (
        "libtiny.so depends on libcudart.so.13" in verify_artifact(cpu_wheel).findings[0].evidence
    )
    assert list_finding_causes(cpu_wheel, 'verify.optional-gpu = ["libtiny.*"]') == []
    settings = CUDA_SETTINGS + "verify.gpu-code = false"
    assert list_finding_causes(
        binary_factory.create_wheel(stem=CU128_STEM, **options), settings
    ) == ["cuda-version-mismatch"]


def test_cuda_minor_version_and_miscompilation_warnings(binary_factory):
    versions = ("12.4", "12.8", "13.0")
    old_library, affected_library, new_library = (
        binary_factory.link_cuda_library("-arch=sm_80", cuda=cuda) for cuda in versions
    )
    settings = 'matrix.accel = ["cuda-{}"]\nbuild.gpu-archs = ["8.0"]'
    (finding,) = verify_artifact(
        binary_factory.create_wheel({"libtiny.so": old_library}, stem=CU128_STEM),
        settings.format(12.8),
    ).findings
    assert finding.evidence.endswith("12.8 variant, and libtiny.so was compiled by CUDA 12.4")
    files = {"libold.so": old_library, "libtiny.so": affected_library}
    assert list_finding_causes(binary_factory.create_wheel(files, stem=CU128_STEM)) == []
    assert list_finding_causes(binary_factory.create_wheel(files, stem="tiny-1.0+cu124")) == [
        "cuda-version-mismatch"
    ]

    warnings = [
        compatibility.list_compiler_warnings(artifact.read_artifact(p))
        for p in (old_library, affected_library, new_library)
    ]
    warned_versions = [
        [warning.split()[1] for warning in library_warnings] for library_warnings in warnings
    ]
    assert warned_versions == [[], ["12.8"], ["13.0.88"]]
    assert "nvcc 12.8 can miscompile" in run_manybuild("inspect", affected_library).stdout
