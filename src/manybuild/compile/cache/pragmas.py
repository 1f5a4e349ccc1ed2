"""Find the pragmas after which preprocessed text no longer determines the object.

`-E` prints most pragmas unchanged, and the compiler proper then expands the macros in them. Others
define macros only in a real compile, as gcc's `#pragma GCC target("avx2")` defines `__AVX2__`.
"""

import re

_PRAGMA = re.compile(rb"#pragma ([^\n]*)")
# These affect diagnostics alone, take no macros, or have their macros expanded by -E.
_SAFE_PRAGMA = re.compile(
    rb"(?:once|omp|message|warning|region|endregion|mark|STDC|(?:push|pop)_macro|(?:nv_)?diag\w*"
    rb"|(?:GCC|clang) +(?:diagnostic|visibility|system_header|poison|warning|(?:push|pop)_options))"
    rb"\b.*"
    rb"|(?:(?:GCC )?(?:unroll|nounroll|ivdep|novector)|pack|nv_exec_check_disable"
    rb"|hd_warning_disable|clang force_cuda_host_device|clang attribute pop)"
    rb"(?:[\s\d(),]|push|pop|begin|end)*"
)
# The intrinsics headers restore the target at their end, and enclose only their own declarations.
_INTRINSICS_HEADER = re.compile(rb'\n# \d+ "[^"\n]*/lib/(?:gcc|clang)/[^"\n]*/include/\w+\.h"')
_TARGET_PRAGMAS = (b"GCC target", b"clang attribute")


def find_unsafe_pragma(text: bytes) -> str:
    """Return the first pragma in the preprocessed `text` that is not known to be safe, or ""."""
    for match in _PRAGMA.finditer(text):
        if _SAFE_PRAGMA.fullmatch(match[1]):
            continue
        line_marker = text.rfind(b"\n# ", 0, match.start())
        if match[1].startswith(_TARGET_PRAGMAS) and _INTRINSICS_HEADER.match(text, line_marker):
            continue
        return match[0].decode(errors="replace")
    return ""
