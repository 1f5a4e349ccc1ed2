"""The environment variables that a cached compile receives, and those in its cache key.

An environment variable that is not in the key is not passed to the compiler, so it cannot change an
object.
"""

import os
import re
from collections.abc import Mapping

from manybuild.compile.errors import UncacheableError

# Read by gcc, clang, binutils, nvcc, hipcc and the dynamic loader.
_COMPILER_VARIABLE = re.compile(
    r"(GCC|CCC|CLANG|LLVM|BINUTILS|NVCC|NVVM\w*|NV|CICC|CUDAFE|PTXAS|OCG|HIP\w*|ROCM|LD|LC)_\w+"
    r"|CPATH|(C|CPLUS|OBJC|OBJCPLUS)_INCLUDE_PATH|COMPILER_PATH|(SUNPRO_)?DEPENDENCIES(_OUTPUT)?"
    r"|CC_(PRINT|LOG)_\w+|LANG|LANGUAGE|TZ|GNUTARGET|SDKROOT|(SYSTEM_)?INCLUDES|AS_SECURE_LOG_FILE"
)
# Set by manybuild, shells and build systems for internal use.
_BUILD_SYSTEM_VARIABLE = re.compile(
    r"(MANYBUILD|CMAKE|MESON|NINJA|SKBUILD|SETUPTOOLS|PKG_CONFIG|GIT|TORCH|PYTORCH|_PYPROJECT)_\w+"
    r"|_?PYTHON\w*|(C|CXX|CPP|LD|AS|CUDA|MAKE|M)FLAGS|MAKE(LEVEL|_TERM\w+|OVERRIDES)|MAX_JOBS|PLAT"
    r"|CC|CXX|AR|LDSHARED|CUDA(CXX|HOSTCXX|ARCHS)|DESTDIR|VIRTUAL_ENV|OLDPWD|SHLVL|_|\w*SAN_OPTIONS"
)
# The effects of these environment variables are in the preprocessed text or in the trace.
_TRACED_VARIABLES = ("PATH", "PWD", "HOME", "TMPDIR", "SOURCE_DATE_EPOCH")
# These environment variables inject options or code that are not validated.
_UNCACHEABLE_VARIABLE = re.compile(
    r"LD_(PRELOAD|AUDIT)|CCC_OVERRIDE_OPTIONS|GCC_COMPARE_DEBUG|HIPCC_COMPILE_FLAGS_APPEND"
)


def select_variables(env: Mapping[str, str], *, wrapper_script: bytes | None) -> dict[str, str]:
    """Return the entries of `env` to pass to the compiler.

    A wrapper could read any environment variable, so it also receives the unknown ones, and the
    build system variables that `wrapper_script` references.
    """
    is_wrapper = wrapper_script is not None
    script_identifiers = set(re.findall(r"\w{2,}", os.fsdecode(wrapper_script or b"")))
    for name, value in env.items():
        if value and _UNCACHEABLE_VARIABLE.fullmatch(name):
            raise UncacheableError(f"the environment variable {name} is not known to be safe")
    return {
        name: value
        for name, value in env.items()
        if name in _TRACED_VARIABLES
        or _COMPILER_VARIABLE.fullmatch(name)
        or name in script_identifiers
        or (is_wrapper and not _BUILD_SYSTEM_VARIABLE.fullmatch(name))
    }


def get_keyed_variables(env: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the entries of `env`, a result of `select_variables`, that belong in the key."""
    return sorted(entry for entry in env.items() if entry[0] not in _TRACED_VARIABLES)
