"""Usage: python -m benchmarks.inspecting [--agreement] [NAME ...]. Prints a Markdown table.

Times `inspect` against unzip, cuobjdump and auditwheel on published artifacts. With --agreement,
compares its results with theirs instead.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from auditwheel.elfutils import elf_find_versioned_symbols
from elftools.elf.elffile import ELFFile

from benchmarks.tools import MANYBUILD_COMMAND, measure_command, use_benchmark_cache
from manybuild.binary import manylinux
from manybuild.cache.directory import Cache
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.network import CONDA_FORGE_URL
from manybuild.toolchain.requests import CondaRequest
from manybuild.util.files import open_atomic

TIMED_ARTIFACTS = ("xgboost==3.0.2", "torch==2.9.1")
AGREEMENT_ARTIFACTS = (
    *("cupy-cuda12x==13.6.0", "libxgboost-2.0.3-cuda118_h09a87be_4.conda", "bitsandbytes==0.49.0"),
    *("torchvision==0.24.1", "lightgbm==4.6.0", "numpy==2.2.6", "cryptography==45.0.5"),
)
PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014")
PYTHON_MODULE_COMMAND = (sys.executable, "-m")
AUDITWHEEL_COMMAND = (*PYTHON_MODULE_COMMAND, "auditwheel", "show")


def download_artifact(name: str, cache: Cache) -> Path:
    directory = cache.root / "artifacts" / name
    if not any(directory.glob("[!.]*")):
        if "==" in name:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"]
            options += [f"--platform={platform}_x86_64" for platform in PLATFORMS]
            subprocess.run(
                [*PYTHON_MODULE_COMMAND, "pip", "download", *options, "-d", directory, name],
                check=True,
            )
        else:
            with open_atomic(directory / name) as temp_path:
                urllib.request.urlretrieve(f"{CONDA_FORGE_URL}/linux-64/{name}", temp_path)
    return next(directory.glob("[!.]*"))


def run_tool(*command: str | Path) -> str:
    """Run `command` and return its stdout, tolerating expected failures.

    cuobjdump fails on a file without GPU code, and `verify` on an artifact with findings.
    """
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode and not result.stdout and "does not contain device" not in result.stderr:
        sys.exit(result.stderr)
    return result.stdout


def measure_speed(wheel: Path, cuobjdump: Path, directory: Path) -> list[str]:
    # The search for binaries with GPU code is excluded from the other tools' times.
    files = json.loads(run_tool(*MANYBUILD_COMMAND, "inspect", "--json", wheel))["files"]
    gpu_binaries = [directory / file["path"] for file in files if file["gpu_archs"]]
    inspect_seconds, peak_megabytes = sorted(
        measure_command(*MANYBUILD_COMMAND, "inspect", wheel) for _ in range(3)
    )[1]
    baseline_seconds = [
        measure_command("unzip", "-q", wheel, "-d", directory)[0],
        sum(measure_command(cuobjdump, "-lelf", "-lptx", path)[0] for path in gpu_binaries),
        measure_command(*AUDITWHEEL_COMMAND, wheel)[0],
    ]
    return [
        f"{wheel.stat().st_size / 1e6:.0f} MB",
        " + ".join(f"{seconds:.1f}" for seconds in baseline_seconds) + " s",
        f"{inspect_seconds:.1f} s, {sum(baseline_seconds) / inspect_seconds:.1f}x",
        f"{peak_megabytes:.0f} MB",
    ]


def compare_results(artifact: Path, cuobjdump: Path, directory: Path) -> list[str]:
    inspection = json.loads(run_tool(*MANYBUILD_COMMAND, "inspect", "--json", artifact))
    files_by_path = {file["path"]: file for file in inspection["files"]}
    if artifact.suffix == ".whl":
        shutil.unpack_archive(artifact, directory, "zip")
    else:
        from rattler import package_streaming

        package_streaming.extract(artifact, directory)
    binaries = [p for p in directory.rglob("*") if p.is_file() and not p.is_symlink() and is_elf(p)]
    arch_mismatches = version_mismatches = gpu_binary_count = 0
    for path in binaries:
        file = files_by_path[str(path.relative_to(directory))]
        # -lelf would drop the suffix f, and only -all shows the PTX of separately compiled code.
        listing = run_tool(cuobjdump, "-all", path)
        fatbin_entries = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", listing)
        expected_archs = {
            f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in fatbin_entries
        }
        gpu_binary_count += bool(expected_archs)
        arch_mismatches += expected_archs != {
            t for t in file["gpu_archs"] if t.startswith(("sm_", "compute_"))
        }
        with path.open("rb") as stream:
            versions = [version for _, version in elf_find_versioned_symbols(ELFFile(stream))]
        expected_versions = [
            manylinux.find_newest_version(versions, family) for family in ("GLIBC", "GLIBCXX")
        ]
        version_mismatches += expected_versions != [file["glibc"], file["glibcxx"]]
    tag = "-"
    # Exclude the host's libraries, whose requirements auditwheel would add.
    if artifact.suffix == ".whl":
        tag = json.loads(run_tool(*AUDITWHEEL_COMMAND, "--json", "--ldpaths=", artifact))["sym_tag"]
        tag, inspected_tag = tag.removesuffix("_x86_64"), inspection["runs_on"]["manylinux"]
        if tag != inspected_tag:
            tag += f", manybuild: {inspected_tag}"
    findings = json.loads(run_tool(*MANYBUILD_COMMAND, "verify", "--json", artifact))["findings"]
    causes = ", ".join(f"`{cause}`" for cause in dict.fromkeys(f["cause"] for f in findings))
    return [
        f"{len(binaries)}, {gpu_binary_count}",
        str(arch_mismatches),
        str(version_mismatches),
        tag,
        causes or "none",
    ]


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inspecting")
    parser.add_argument("names", nargs="*", help="as xgboost==3.0.2, or a file on conda-forge")
    parser.add_argument("--agreement", action="store_true")
    arguments = parser.parse_args()
    cache = use_benchmark_cache()
    extra_names = AGREEMENT_ARTIFACTS if arguments.agreement else ()
    names = arguments.names or [*TIMED_ARTIFACTS, *extra_names]
    artifacts = {name: download_artifact(name, cache) for name in names}
    specs = ("cuda-cuobjdump", "cuda-version 13.0.*")
    tools_prefix = EnvironmentManager(cache).install_prefix(
        CondaRequest(part="test", platform="linux-64", glibc="2.28", specs=specs)
    )
    if arguments.agreement:
        columns = (
            "Binaries, with NVIDIA code | GPU architecture mismatches | Minimum version mismatches "
            "| Tag | `verify` findings"
        )
    else:
        columns = "Size | unzip + cuobjdump + auditwheel | `inspect` | Peak memory"
    print(f"| Artifact | {columns} |\n|{'---|' * (columns.count('|') + 2)}", flush=True)
    for name, artifact in artifacts.items():
        with tempfile.TemporaryDirectory() as directory:
            create_row = compare_results if arguments.agreement else measure_speed
            row = create_row(artifact, tools_prefix / "bin/cuobjdump", Path(directory))
        print(f"| {' | '.join([name.replace('==', ' '), *row])} |", flush=True)


if __name__ == "__main__":
    main()
