"""The instruction set extensions above each architecture's baseline, and their identifiers."""

from collections.abc import Collection
from typing import NamedTuple


class CpuidRegister(NamedTuple):
    leaf: int
    subleaf: int | None  # None if the leaf ignores ECX.
    name: str


class X86Extension(NamedTuple):
    name: str  # As in gcc's -mNAME and __builtin_cpu_supports.
    register: CpuidRegister
    bit: int
    cpuinfo_flag: str  # In /proc/cpuinfo.
    decoder_feature: str  # A member of iced_x86.CpuidFeature.


_LEAF_1_ECX = CpuidRegister(1, None, "ecx")
_LEAF_7_EBX, _LEAF_7_ECX, _LEAF_7_EDX = (CpuidRegister(7, 0, r) for r in ("ebx", "ecx", "edx"))
_LEAF_7_1_EAX = CpuidRegister(7, 1, "eax")
_EXTENDED_ECX = CpuidRegister(0x80000001, None, "ecx")

X86_EXTENSIONS = (
    X86Extension("sse3", _LEAF_1_ECX, 0, "pni", "SSE3"),
    X86Extension("ssse3", _LEAF_1_ECX, 9, "ssse3", "SSSE3"),
    X86Extension("sse4.1", _LEAF_1_ECX, 19, "sse4_1", "SSE4_1"),
    X86Extension("sse4.2", _LEAF_1_ECX, 20, "sse4_2", "SSE4_2"),
    X86Extension("sse4a", _EXTENDED_ECX, 6, "sse4a", "SSE4A"),
    X86Extension("popcnt", _LEAF_1_ECX, 23, "popcnt", "POPCNT"),
    X86Extension("aes", _LEAF_1_ECX, 25, "aes", "AES"),
    X86Extension("pclmul", _LEAF_1_ECX, 1, "pclmulqdq", "PCLMULQDQ"),
    X86Extension("avx", _LEAF_1_ECX, 28, "avx", "AVX"),
    X86Extension("avx2", _LEAF_7_EBX, 5, "avx2", "AVX2"),
    X86Extension("f16c", _LEAF_1_ECX, 29, "f16c", "F16C"),
    X86Extension("fma", _LEAF_1_ECX, 12, "fma", "FMA"),
    X86Extension("fma4", _EXTENDED_ECX, 16, "fma4", "FMA4"),
    X86Extension("xop", _EXTENDED_ECX, 11, "xop", "XOP"),
    X86Extension("bmi", _LEAF_7_EBX, 3, "bmi1", "BMI1"),
    X86Extension("bmi2", _LEAF_7_EBX, 8, "bmi2", "BMI2"),
    X86Extension("lzcnt", _EXTENDED_ECX, 5, "abm", "LZCNT"),
    X86Extension("movbe", _LEAF_1_ECX, 22, "movbe", "MOVBE"),
    X86Extension("adx", _LEAF_7_EBX, 19, "adx", "ADX"),
    X86Extension("sha", _LEAF_7_EBX, 29, "sha_ni", "SHA"),
    X86Extension("gfni", _LEAF_7_ECX, 8, "gfni", "GFNI"),
    X86Extension("vaes", _LEAF_7_ECX, 9, "vaes", "VAES"),
    X86Extension("vpclmulqdq", _LEAF_7_ECX, 10, "vpclmulqdq", "VPCLMULQDQ"),
    X86Extension("avxvnni", _LEAF_7_1_EAX, 4, "avx_vnni", "AVX_VNNI"),
    X86Extension("avx512f", _LEAF_7_EBX, 16, "avx512f", "AVX512F"),
    X86Extension("avx512cd", _LEAF_7_EBX, 28, "avx512cd", "AVX512CD"),
    X86Extension("avx512bw", _LEAF_7_EBX, 30, "avx512bw", "AVX512BW"),
    X86Extension("avx512dq", _LEAF_7_EBX, 17, "avx512dq", "AVX512DQ"),
    X86Extension("avx512vl", _LEAF_7_EBX, 31, "avx512vl", "AVX512VL"),
    X86Extension("avx512ifma", _LEAF_7_EBX, 21, "avx512ifma", "AVX512_IFMA"),
    X86Extension("avx512vbmi", _LEAF_7_ECX, 1, "avx512vbmi", "AVX512_VBMI"),
    X86Extension("avx512vbmi2", _LEAF_7_ECX, 6, "avx512_vbmi2", "AVX512_VBMI2"),
    X86Extension("avx512vnni", _LEAF_7_ECX, 11, "avx512_vnni", "AVX512_VNNI"),
    X86Extension("avx512bitalg", _LEAF_7_ECX, 12, "avx512_bitalg", "AVX512_BITALG"),
    X86Extension("avx512vpopcntdq", _LEAF_7_ECX, 14, "avx512_vpopcntdq", "AVX512_VPOPCNTDQ"),
    X86Extension("avx512bf16", _LEAF_7_1_EAX, 5, "avx512_bf16", "AVX512_BF16"),
    X86Extension("avx512fp16", _LEAF_7_EDX, 23, "avx512_fp16", "AVX512_FP16"),
    X86Extension("amx-tile", _LEAF_7_EDX, 24, "amx_tile", "AMX_TILE"),
    X86Extension("amx-int8", _LEAF_7_EDX, 25, "amx_int8", "AMX_INT8"),
    X86Extension("amx-bf16", _LEAF_7_EDX, 22, "amx_bf16", "AMX_BF16"),
)

# The macro that gcc and clang predefine for each extension. AArch64 keys are -march names.
PREDEFINED_MACROS = {
    **{e.name: f"__{e.name.upper().replace('.', '_').replace('-', '_')}__" for e in X86_EXTENSIONS},
    "crc": "__ARM_FEATURE_CRC32",
    "crypto": "__ARM_FEATURE_CRYPTO",
    "lse": "__ARM_FEATURE_ATOMICS",
    "rdma": "__ARM_FEATURE_QRDMX",
    "fp16": "__ARM_FEATURE_FP16_VECTOR_ARITHMETIC",
    "dotprod": "__ARM_FEATURE_DOTPROD",
    "i8mm": "__ARM_FEATURE_MATMUL_INT8",
    "bf16": "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC",
    "sve": "__ARM_FEATURE_SVE",
    "sve2": "__ARM_FEATURE_SVE2",
    "sme": "__ARM_FEATURE_SME",
}


def sort_extensions(names: Collection[str]) -> tuple[str, ...]:
    """Return `names` with the oldest extensions first."""
    return tuple(name for name in PREDEFINED_MACROS if name in names)
