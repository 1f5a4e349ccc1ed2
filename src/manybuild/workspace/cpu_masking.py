"""Mask the build host's CPU features from one variant's build. See `compile/cpu_probes.py`."""

import os
import shutil
from collections import Counter
from pathlib import Path

from manybuild.compile import cpu_probes
from manybuild.compile.args.cpu_options import CpuTarget
from manybuild.plan.recipe import Recipe
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.installed import HostCompiler
from manybuild.util import process
from manybuild.util.files import write_script

PROBE_HEADER = "libexec/cpu-probe.h"
PROBE_MARKER = "cpu-probe-has-run"
_REMOVED_OPTIONS = "libexec/removed-cpu-options"
_CPUINFO = "libexec/masked-cpuinfo"
_LDD_SCRIPT = (
    f'LD_PRELOAD=$(echo "$LD_PRELOAD" | sed "s|[^ :]*/{cpu_probes.PRELOAD_NAME}||g") '
    'exec {ldd} "$@"'
)


def write_masking_files(variant_directory: Path, cpu_target: CpuTarget) -> None:
    extensions = cpu_target.probed_extensions
    (variant_directory / PROBE_HEADER).write_text(cpu_probes.format_header(extensions))
    (variant_directory / _CPUINFO).write_text(cpu_probes.format_cpuinfo(extensions))
    if ldd := shutil.which("ldd", path=os.defpath):
        # ldd lists preloaded libraries, and a script that copies its results would bundle this one.
        write_script(variant_directory / "bin/ldd", _LDD_SCRIPT.format(ldd=ldd))


def write_removed_options(variant_directory: Path, options: Counter[str]) -> None:
    """Record the `options` that this build's compilers drop, for `manybuild shell`."""
    (variant_directory / _REMOVED_OPTIONS).write_text(" ".join(options.elements()))


def read_removed_options(variant_directory: Path) -> Counter[str]:
    path = variant_directory / _REMOVED_OPTIONS
    return Counter(path.read_text().split() if path.exists() else ())


def add_masking_variables(
    env: dict[str, str],
    variant_directory: Path,
    recipe: Recipe,
    compiler: HostCompiler,
    environments: EnvironmentManager,
) -> None:
    env[cpu_probes.MARKER_VARIABLE] = str(variant_directory / PROBE_MARKER)
    # A sanitizer's runtime must be the first library that an instrumented executable loads.
    if recipe.arch != "x86_64" or recipe.cross or recipe.build.sanitizer != "none":
        return

    def compile_library(directory: Path) -> None:
        options = ["-shared", "-fPIC", "-O2", "-o", str(directory / cpu_probes.PRELOAD_NAME)]
        process.check_output(
            [*compiler.cc, *options, "-x", "c", "-", "-ldl"],
            env={"PATH": os.environ.get("PATH", os.defpath)},
            input=cpu_probes.PRELOAD_SOURCE,
        )

    inputs = [cpu_probes.PRELOAD_SOURCE, compiler.identity]
    directory = environments.get_or_create("cpuinfo", inputs, compile_library)
    env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} {directory / cpu_probes.PRELOAD_NAME}".strip()
    env[cpu_probes.CPUINFO_VARIABLE] = str(variant_directory / _CPUINFO)
