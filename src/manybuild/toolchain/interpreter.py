"""Configure conda-forge's CPython to build extensions like a manylinux CPython."""

import shlex
from pathlib import Path

from manybuild.util.files import write_atomic, write_script

# conda-forge's flags contain the interpreter's prefix, which would become an RPATH in every
# extension. They also differ between versions, which would prevent sharing objects. These are
# Python 3.12's flags without the prefix, at the optimization level of manylinux's Pythons.
_OPT_FLAGS = "-DNDEBUG -O3 -Wall"
_SYSCONFIG_OVERRIDES = {
    "CC": "gcc -pthread",
    "CXX": "g++ -pthread",
    "OPT": _OPT_FLAGS,
    "CFLAGS": f"-fno-strict-overflow -Wsign-compare {_OPT_FLAGS} -fPIC",
    "CPPFLAGS": "",
    "LDFLAGS": "",
    "LDSHARED": "gcc -pthread -shared",
    "LDCXXSHARED": "g++ -pthread -shared",
    "AR": "ar",
}


def override_sysconfig_flags(prefix: Path) -> None:
    for module in {path.resolve() for path in prefix.glob("lib/python3*/_sysconfigdata_*.py")}:
        override_code = f"\nbuild_time_vars.update({_SYSCONFIG_OVERRIDES!r})\n"
        write_atomic(module, module.read_bytes() + override_code.encode())
        for bytecode_file in module.parent.glob(f"__pycache__/{module.stem}.*.pyc"):
            bytecode_file.unlink()


def get_emulator_command(emulator_prefix: Path) -> tuple[str, ...]:
    sysroot = emulator_prefix / "aarch64-conda-linux-gnu/sysroot"
    return (str(emulator_prefix / "bin/qemu-execve-aarch64"), "-L", str(sysroot))


def wrap_python_with_emulator(prefix: Path, emulator_prefix: Path) -> None:
    """Replace the foreign-architecture Python in `prefix` with a wrapper that runs it in QEMU.

    The wrapper works through any symlink and from any process. A build then sees the target's
    sysconfig, headers and packages, and needs no other cross-compilation support. The compilers
    that it starts are native.
    """
    executable = (prefix / "bin/python3").resolve()
    real_executable = executable.rename(executable.with_name("emulated-python"))
    write_script(
        executable,
        f'exec {shlex.join(get_emulator_command(emulator_prefix))} -0 "$0" {real_executable} "$@"',
    )


def find_site_packages(venv: Path) -> Path:
    """Return `venv`'s resolved site-packages. A conda prefix has a lib/python3.1 symlink too."""
    return next(venv.glob("lib/python3*/site-packages")).resolve()
