"""Add terminal and CI prefixes to a log, and generate harmless lines to surround it."""

import io
import random

from manybuild.diagnose.analyze import diagnose_log

HARMLESS_LINES = [
    "fatal: not a git repository (or any of the parent directories): .git",
    "conftest.c:9:10: fatal error: minix/config.h: No such file or directory",
    "-- Performing Test HAVE_FLAG_{n} - Failed",
    "-- Could NOT find Doxygen (missing: DOXYGEN_EXECUTABLE)",
    "[{n}/9000] g++ -Werror -Wall -Werror=format -std=c++11 -fPIC -c src/error_{n}.cpp -o killed.o",
    "src/out_of_memory.cc:{n}:5: warning: unused variable 'error' [-Wunused-variable]",
    "copying pkg/errors_{n}.py -> build/lib/pkg",
    "make[2]: [Makefile:{n}: clean] Error 1 (ignored)",
    "test_fatal_error_{n} ... ok",
    "WARNING: cache write failed: No space left on device",
    "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old",
    "nvcc warning : Support for offline compilation for architectures prior to 75 will be removed",
]
LINE_PREFIX_FORMATS = {
    "github": "2026-03-01T10:20:30.1234567Z {}\r\n",
    "gh": "build\tRun make\t2026-03-01T10:20:30.1234567Z       {}\n",
    "docker": "#14 312.5   \x1b[91m{}\x1b[0m\n",
    "jenkins": "[2026-03-01T10:20:30.123Z] \x1b[1;31m{}\x1b[m\x1b[K\n",
    "gitlab": "2026-03-01T10:20:30.123456Z 01E {}\n",
}


def diagnose_text(text):
    return diagnose_log(io.BytesIO(text.encode()))


def add_line_prefix(text, prefix):
    return "".join(map(prefix.format, text.splitlines()))


def generate_harmless_lines(line_count, seed=0):
    choices = random.Random(seed).choices(HARMLESS_LINES, k=line_count)
    return "".join(template.format(n=n) + "\n" for n, template in enumerate(choices))
