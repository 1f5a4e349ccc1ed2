"""Determine which shared libraries an artifact does not bundle."""

from fnmatch import fnmatchcase
from glob import has_magic

from manybuild.plan.recipe import Recipe

# Driver libraries must match the kernel module of the host that loads them.
DRIVER_LIBRARIES = ("libcuda.so*", "libnvidia-*.so*", "libnvcuvid.so*", "libnvoptix.so*")
ROCM_LIBRARIES = (
    *("libamdhip64.so*", "libamd_comgr.so*", "libhsa-runtime64.so*", "libhsakmt.so*"),
    *("libhip*.so*", "libroc[abfmpstx]*.so*", "librocrand.so*", "librccl.so*", "libMIOpen.so*"),
)
# A sanitizer's runtime must be the first library in the process.
SANITIZER_LIBRARIES = ("libasan.so*", "libtsan.so*", "libubsan.so*", "libclang_rt.*.so")


def list_excluded_globs(recipe: Recipe) -> list[str]:
    """Return the globs of libraries that must not be bundled, excluding those from torch."""
    rocm_globs = [
        glob
        for glob in (ROCM_LIBRARIES if recipe.rocm else ())
        if not any(_patterns_overlap(glob, pattern) for pattern in recipe.package.bundle)
    ]
    return [*DRIVER_LIBRARIES, *SANITIZER_LIBRARIES, *rocm_globs, *recipe.package.exclude]


def list_requested_patterns(recipe: Recipe) -> list[str]:
    """Return the `package.bundle` patterns whose matches are bundled even if nothing links them.

    A pattern for ROCm's libraries only cancels their exclusion, unless it is an exact file name.
    """
    if recipe.uses_toolchain_file:
        return []
    return [
        pattern
        for pattern in recipe.package.bundle
        if not any(_patterns_overlap(glob, pattern) for glob in ROCM_LIBRARIES)
        or (recipe.rocm and not has_magic(pattern))
    ]


def _patterns_overlap(first: str, second: str) -> bool:
    return fnmatchcase(first, second) or fnmatchcase(second, first)
