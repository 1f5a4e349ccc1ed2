"""Install the libstdc++ and libgcc_s versions that a manylinux tag guarantees."""

from pathlib import Path

from manybuild.platforms.linux import CONDA_SUBDIRS
from manybuild.toolchain import network, requests
from manybuild.toolchain.environments import EnvironmentManager
lazy from manybuild.toolchain import conda

CXX_RUNTIME_LIBRARIES = frozenset(["libstdc++.so.6", "libgcc_s.so.1"])

# Pinned by file name and hash, so that they require neither a solve nor a lock file entry.
_GCC_8 = (
    "libstdcxx-ng-8.5.0-hb70a093_19.tar.bz2"
    "#14d6612d172c899bc808378ed06fadf2d0b159283348ca267cbca26e4b7f329c",
    "libgcc-ng-8.5.0-h9698f3f_19.tar.bz2"
    "#6f45713d91001c321676ee3c5ce6f9ef6fdd1220a2c3b9fc57a6edd8abe9e86b",
)
_GCC_11 = (
    "libstdcxx-ng-11.4.0-hc0a3c3a_13.conda"
    "#50f176c5fa83e1b01cf1f28b9e65796bb1115f3ec72393588b6ab0590723dd39",
    "libgcc-ng-11.4.0-h77fa898_13.conda"
    "#9d726bbe28a852c5d583b5c05b362fbb9d2812f550af02c53fd3b6857a8e39ec",
)
# The GCC releases of RHEL 8 and 9. For glibc 2.17, toolchain/static_libstdcxx.py
# links libstdc++ statically.
_PACKAGES = {
    ("x86_64", "2.17"): _GCC_8,
    ("x86_64", "2.28"): _GCC_8,
    ("x86_64", "2.34"): _GCC_11,
}


def install_cxx_runtime(environments: EnvironmentManager, arch: str, glibc: str) -> Path | None:
    """Return the directory of the libraries, or None if none are pinned for `arch` and `glibc`."""
    if not (files := _PACKAGES.get((arch, glibc))):
        return None
    subdir = CONDA_SUBDIRS[arch]
    packages = [f"{network.CONDA_FORGE_URL}/{subdir}/{file}" for file in files]
    specs = tuple(file.partition("#")[0] for file in files)
    request = requests.CondaRequest(part="runtime", platform=subdir, glibc=glibc, specs=specs)

    def install_packages(prefix: Path) -> None:
        conda.install_packages(
            request, packages, prefix, environments.cache.downloads_directory, hash_all_files=True
        )

    return environments.get_or_create(request.part, packages, install_packages) / "lib"
