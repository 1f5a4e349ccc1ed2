"""Detect which of libstdc++'s two ABIs a binary uses, from its imported and exported symbols."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from manybuild.binary.elf import Symbols

CxxAbi = Literal["cxx11", "pre-cxx11", "mixed", "none"]

_CXX11_MARKERS = ("St7__cxx11", "B5cxx11")
_PRE_CXX11_CLASSES = "4listI|15basic_stringbufI|18basic_stringstreamI|19basic_[io]stringstreamI"
_PRE_CXX11_CANDIDATE = re.compile(f"S[sb]|St(?:{_PRE_CXX11_CLASSES})")
# Enough of the Itanium mangling to skip identifiers: the `Ss` in `5isSsl` is not std::string.
_MANGLING_TOKEN = re.compile(
    rf"(?P<old>{_PRE_CXX11_CANDIDATE.pattern})|S[0-9A-Z]*_|[TA]\d*_|Dv\d+_|L[a-z]n?\d+E|[CD]\d|S[a-z]"
    r"|Thn?\d+_|Tvn?\d+_n?\d+_|U[tl]\w*?_|(?P<length>\d{1,9})"
)
_STANDARD_LIBRARY_SYMBOL = re.compile(
    r"_Z(?:T[VISTCHW]|G[VR]|GTt|Z|Thn?\d+_|Tvn?\d+_n?\d+_|[PKF])*N?[rVKRO]*"
    r"(?:S[tabsiod]|9__gnu_cxx|10__cxxabiv1|11__gnu_debug)"
)
_RUNTIME_SUPPORT_SYMBOL = re.compile(
    r"_Z(n[wa]|d[la]|T[IS]P?K?[a-z]$)|__cxa_|__gxx_|__dynamic_cast|_Unwind_"
)


class AbiEvidence(Struct, frozen=True, kw_only=True):
    """The ABIs found in each category of a binary's symbols, each with one example symbol.

    Statically linked code also calls the standard library, and a static libstdc++ exports both
    ABIs. So `runtime` is used only if `imports` and `exports` are empty.
    """

    imports: dict[str, str]  # Functions of other libraries, such as torch.
    exports: dict[str, str]  # Functions that the binary defines.
    runtime: dict[str, str]  # Standard library functions, imported or exported.

    @property
    def abi(self) -> CxxAbi:
        examples = (self.imports | self.exports) or self.runtime
        if len(examples) > 1:
            return "mixed"
        return "cxx11" if "cxx11" in examples else "pre-cxx11" if examples else "none"


def get_symbol_abi(name: str) -> str | None:
    """Return the ABI of the mangled `name`, or None if it is identical under both ABIs."""
    if not name.startswith("_Z"):
        return None
    if _CXX11_MARKERS[0] in name or _CXX11_MARKERS[1] in name:
        return "cxx11"
    position = 2
    if _PRE_CXX11_CANDIDATE.search(name):
        while token := _MANGLING_TOKEN.search(name, position):
            if token["old"]:
                return "pre-cxx11"
            position = token.end() + int(token["length"] or 0)
    return None


def is_cxx_runtime_symbol(name: str) -> bool:
    return bool(_STANDARD_LIBRARY_SYMBOL.match(name) or _RUNTIME_SUPPORT_SYMBOL.match(name))


def collect_abi_evidence(symbols: Symbols) -> AbiEvidence:
    imports, runtime_imports = _find_example_symbols(symbols.imported)
    exports, runtime_exports = _find_example_symbols(symbols.exported)
    # A fully embedded libstdc++ exports both ABIs, regardless of which one the other code uses.
    runtime = runtime_imports or (runtime_exports if len(runtime_exports) == 1 else {})
    return AbiEvidence(imports=imports, exports=exports, runtime=runtime)


def _find_example_symbols(names: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the shortest of `names` for each ABI: outside the standard library, and within it."""
    examples: tuple[dict[str, str], dict[str, str]] = ({}, {})
    for name in names:
        if abi := get_symbol_abi(name):
            examples_by_abi = examples[bool(_STANDARD_LIBRARY_SYMBOL.match(name))]
            example = examples_by_abi.get(abi)
            if example is None or (len(name), name) < (len(example), example):
                examples_by_abi[abi] = name
    return examples
