"""Restrict a build's CPU feature detection to the variant's baseline.

A preloaded library redirects /proc/cpuinfo. A force-included header masks CPUID and
__builtin_cpu_supports in the build's test programs, and makes those that execute a SIMD instruction
trap.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from manybuild.binary.instruction_sets import X86_EXTENSIONS, CpuidRegister

CPUINFO_VARIABLE = "MANYBUILD_CPUINFO"  # The file that replaces /proc/cpuinfo.
# The header has no effect unless this environment variable is set, because an executable that
# includes the header may be packaged. The value is a directory that the executable creates.
MARKER_VARIABLE = "MANYBUILD_CPU_PROBE_MARKER"
TRAP_MACRO = "MANYBUILD_CPU_PROBE_TRAPS"
PRELOAD_NAME = "libmanybuild-cpuinfo.so"

CPU_QUERY = re.compile(rb"__builtin_cpu_supports|cpuid", re.IGNORECASE)
SIMD_CODE = re.compile(rb"intrin\.h|arm_(neon|sve|sme|acle)\.h|asm(__)?\b")

PRELOAD_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int redirect_descriptor(int fd, const char *path) {
  char link[32], target[32] = "";
  const char *replacement;
  if (fd < 0 || !strstr(path, "cpuinfo") || !(replacement = getenv("MANYBUILD_CPUINFO"))) return fd;
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (readlink(link, target, sizeof target - 1) < 0 || strcmp(target, "/proc/cpuinfo")) return fd;
  int masked_fd = syscall(SYS_openat, AT_FDCWD, replacement, O_RDONLY | O_CLOEXEC);
  if (masked_fd < 0) return fd;
  dup3(masked_fd, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
  close(masked_fd);
  return fd;
}

static FILE *redirect_stream(FILE *stream, const char *path) {
  if (stream) redirect_descriptor(fileno(stream), path);
  return stream;
}

/* The constructor keeps dlsym out of signal handlers and vfork children. */
#define WRAP(name, type, redirect, parameters, arguments)                   \
  static type(*next_##name) parameters;                                     \
  __attribute__((constructor)) static void resolve_##name(void) {           \
    next_##name = dlsym(RTLD_NEXT, #name);                                  \
  }                                                                         \
  type name parameters {                                                    \
    if (!next_##name) resolve_##name();                                     \
    return redirect(next_##name arguments, path);                           \
  }
#define WRAP_OPEN(name) WRAP(name, int, redirect_descriptor,                \
  (const char *path, int flags, int mode), (path, flags, mode))
#define WRAP_OPENAT(name) WRAP(name, int, redirect_descriptor,              \
  (int directory, const char *path, int flags, int mode), (directory, path, flags, mode))
#define WRAP_FOPEN(name) WRAP(name, FILE *, redirect_stream,                \
  (const char *path, const char *mode), (path, mode))

WRAP_OPEN(open) WRAP_OPEN(open64) WRAP_OPEN(__open_2) WRAP_OPEN(__open64_2)
WRAP_OPENAT(openat) WRAP_OPENAT(openat64) WRAP_OPENAT(__openat_2) WRAP_OPENAT(__openat64_2)
WRAP_FOPEN(fopen) WRAP_FOPEN(fopen64)

/* AddressSanitizer otherwise aborts a program in which this library precedes its runtime. */
const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
"""

_HEADER = """\
#pragma GCC system_header
#ifndef __ASSEMBLER__
extern char *manybuild_getenv(const char *) __asm__("getenv");
extern int manybuild_mkdir(const char *, unsigned) __asm__("mkdir");
__attribute__((used)) static volatile int manybuild_is_masked __asm__("manybuild_is_masked");
__attribute__((constructor(101))) static void manybuild_start_probe(void) {{
  const char *marker = manybuild_getenv("{marker_variable}");
  if (!marker) return;
  manybuild_is_masked = 1;
  manybuild_mkdir(marker, 0755);
#ifdef {trap_macro}
  __builtin_trap();
#endif
}}
#ifdef __x86_64__
#define __builtin_cpu_supports(name) (__builtin_cpu_supports(name) && \\
  !(manybuild_is_masked && __builtin_strstr(" {hidden_names} ", " " name " ")))
__asm__("{cpuid_macro}");
#endif
#endif
"""
_X86_LEVELS = {"x86-64-v2": "sse4.2", "x86-64-v3": "avx2", "x86-64-v4": "avx512f"}


def format_header(visible_extensions: Collection[str]) -> str:
    hidden_extensions = [e for e in X86_EXTENSIONS if e.name not in visible_extensions]
    hidden_levels = [level for level, name in _X86_LEVELS.items() if name not in visible_extensions]
    hidden_bits: dict[CpuidRegister, int] = defaultdict(int)
    for extension in hidden_extensions:
        hidden_bits[extension.register] |= 1 << extension.bit
    return _HEADER.format(
        marker_variable=MARKER_VARIABLE,
        trap_macro=TRAP_MACRO,
        hidden_names=" ".join(
            [*(extension.name for extension in hidden_extensions), *hidden_levels]
        ),
        cpuid_macro=_format_cpuid_macro(hidden_bits),
    )


def _format_cpuid_macro(hidden_bits: Mapping[CpuidRegister, int]) -> str:
    """Return, escaped for a C string, an assembler macro that replaces the CPUID instruction."""
    # It saves the leaf and the subleaf below the red zone.
    lines = [".macro cpuid", "lea -128(%rsp), %rsp", "push %rax", "push %rcx", ".byte 0x0f, 0xa2"]
    label = 9071  # A local label, with a number that the surrounding code is unlikely to use.
    for register, bits in hidden_bits.items():
        lines += ["cmpl $0, manybuild_is_masked(%rip)", f"je {label}f"]
        lines += [f"cmpl ${register.leaf:#x}, 8(%rsp)", f"jne {label}f"]
        if register.subleaf is not None:
            lines += [f"cmpl ${register.subleaf}, (%rsp)", f"jne {label}f"]
        lines += [f"andl ${~bits & 0xFFFFFFFF:#x}, %{register.name}", f"{label}:"]
    return r"\n".join([*lines, "lea 144(%rsp), %rsp", ".endm"])


@cache
def format_cpuinfo(visible_extensions: frozenset[str]) -> str:
    """Return the text of /proc/cpuinfo with only the extensions in `visible_extensions`."""
    visibility = {e.cpuinfo_flag: e.name in visible_extensions for e in X86_EXTENSIONS}

    @cache
    def filter_flags(line: str) -> str:
        flags = line.split(" ")
        return " ".join(
            flag for flag in flags if visibility.get(flag, not flag.startswith(("avx", "amx")))
        )

    cpuinfo = Path("/proc/cpuinfo").read_text()
    return re.sub(r"(?m)^flags\s*:.*", lambda match: filter_flags(match[0]), cpuinfo)


def remove_preload(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without the cpuinfo library, since any LD_PRELOAD makes a call uncacheable."""
    entries = re.findall(r"[^\s:]+", env.get("LD_PRELOAD", ""))
    other_libraries = " ".join(entry for entry in entries if not entry.endswith(PRELOAD_NAME))
    compiler_env = {name: value for name, value in env.items() if name != "LD_PRELOAD"}
    return compiler_env | {"LD_PRELOAD": other_libraries} if other_libraries else compiler_env
