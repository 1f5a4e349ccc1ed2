"""Parsing and serialization of the values of the accel and python axes, and GPU architectures."""

import pytest

from manybuild.compat.accelerator import Accelerator, AcceleratorKind
from manybuild.compat.gpu_archs import GpuArch
from manybuild.compat.python_version import PythonVersion


@pytest.mark.parametrize(
    ("text", "kind", "tag"),
    [
        ("cpu", AcceleratorKind.CPU, "cpu"),
        ("cuda-12.8", AcceleratorKind.CUDA, "cu128"),
        ("rocm-6.2.4", AcceleratorKind.ROCM, "rocm6.2.4"),
    ],
)
def test_accelerator_round_trip(text, kind, tag):
    accelerator = Accelerator.parse(text)
    assert (str(accelerator), accelerator.kind, accelerator.tag) == (text, kind, tag)


@pytest.mark.parametrize("text", ["", "cuda", "cuda-", "cpu-1.0", "cu128", "cuda-12.x", "xpu-1.0"])
def test_invalid_accelerator_is_rejected(text):
    assert Accelerator.try_parse(text) is None
    with pytest.raises(ValueError, match="invalid accelerator"):
        Accelerator.parse(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("rocm-6.2", True), ("rocm-6.2.4", True), ("rocm-6.20", False), ("cuda-6.2", False)],
)
def test_accelerator_includes_only_its_patch_releases(text, expected):
    assert Accelerator.parse("rocm-6.2").includes(Accelerator.parse(text)) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3.9", ("3.9", "cp39", "cp39", "py39")), ("3.14t", ("3.14", "cp314", "cp314t", "py314t"))],
)
def test_python_version_round_trip(text, expected):
    python = PythonVersion.parse(text)
    assert str(python) == text
    assert (python.release, python.interpreter_tag, python.abi_tag, python.conda_tag) == expected


@pytest.mark.parametrize("text", ["", "3", "3.12.1", "3.012", "3.13tt", "cp312"])
def test_invalid_python_version_is_rejected(text):
    assert PythonVersion.try_parse(text) is None
    with pytest.raises(ValueError, match="invalid Python version"):
        PythonVersion.parse(text)


@pytest.mark.parametrize(
    ("text", "code_targets", "is_forward_compatible"),
    [
        ("8.6", ("sm_86",), True),
        ("9.0a", ("sm_90a",), False),
        ("12.0+PTX", ("sm_120", "compute_120"), True),
        ("gfx942", ("gfx942",), False),
    ],
)
def test_gpu_arch_round_trip(text, code_targets, is_forward_compatible):
    gpu_arch = GpuArch.parse(text)
    assert (str(gpu_arch), gpu_arch.code_targets) == (text, code_targets)
    assert gpu_arch.is_forward_compatible is is_forward_compatible
