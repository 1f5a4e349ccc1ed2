"""Linux with glibc: conda-forge's sysroots, manylinux tags and ELF binaries."""

from pathlib import Path

from msgspec import Struct

from manybuild.compat.release_database import parse_version
lazy from manybuild.binary import elf

CONDA_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
DEFAULT_GLIBC = "2.28"


class LinuxPlatform(Struct, frozen=True):
    """The `TargetPlatform` for the CPU architecture `arch` and the minimum version `glibc`."""

    arch: str
    glibc: str | None = None

    @property
    def name(self) -> str:
        return "linux"

    @property
    def min_os_version(self) -> str | None:
        return self.glibc

    @property
    def conda_subdir(self) -> str:
        return CONDA_SUBDIRS[self.arch]

    @property
    def target_triple(self) -> str:
        return f"{self.arch}-conda-linux-gnu"

    def list_compiler_specs(self, compiler: str) -> list[str]:
        family, _, version = compiler.partition("-")
        gcc_version, clang_specs = version, []
        if family == "clang":
            clang_specs = [f"{name} {version}.*" for name in ("clang", "clangxx", "compiler-rt")]
            clang_specs.append("llvm-openmp")
            # clang uses gcc's linker, start files and libstdc++, whose newer headers an old clang
            # cannot parse.
            gcc_version = "14" if parse_version(version) >= (18,) else "12"
        return [
            f"gcc_impl_{self.conda_subdir} {gcc_version}.*",
            f"gxx_impl_{self.conda_subdir} {gcc_version}.*",
            f"sysroot_{self.conda_subdir} {self.glibc or DEFAULT_GLIBC}.*",
            *clang_specs,
        ]

    @property
    def native_tag(self) -> str:
        return f"linux_{self.arch}"

    @property
    def portable_tag(self) -> str | None:
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.arch}" if self.glibc else None

    @property
    def marker_environment(self) -> dict[str, str]:
        # The other markers default to the host's, and the host is Linux too.
        return {"platform_machine": self.arch}

    def is_binary(self, path: Path) -> bool:
        return elf.read_dynamic_section(path) is not None

    @property
    def library_path_variable(self) -> str:
        return "LD_LIBRARY_PATH"

    def get_scripts_directory(self, prefix: Path) -> Path:
        return prefix / "bin"

    def get_python_path(self, prefix: Path) -> Path:
        return self.get_scripts_directory(prefix) / "python3"

    def get_shell_command(self, script: str) -> list[str]:
        return ["/bin/sh", "-ec", script]
