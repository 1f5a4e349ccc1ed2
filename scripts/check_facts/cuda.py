"""Check cuda.toml against NVIDIA's compilers and headers, from conda-forge or else PyPI."""

import re
import subprocess
import tempfile
from pathlib import Path

from .packages import (
    CondaPackage,
    Wheel,
    extract_group,
    get_newest_conda_packages,
    get_newest_wheels,
)
from .report import CheckReport, Table, TableEntry

Package = CondaPackage | Wheel


def check_cuda_table(table: Table, report: CheckReport) -> None:
    # The wheels before CUDA 13 contain ptxas and the headers, but no nvcc.
    legacy_wheels = get_newest_wheels("nvidia-cuda-nvcc-cu11") | get_newest_wheels(
        "nvidia-cuda-nvcc-cu12"
    )
    compilers: dict[str, Package] = {
        **get_newest_wheels("nvidia-cuda-nvcc"),
        **get_newest_conda_packages("cuda-nvcc-tools"),
    }
    headers: dict[str, Package] = {
        **legacy_wheels,
        **get_newest_wheels("nvidia-cuda-crt"),
        **get_newest_conda_packages("cuda-crt-dev_linux-64"),
    }
    report.check_new_releases("cuda", table, [*compilers, *headers], "conda-forge or PyPI")

    for release, entry in table.items():
        subject = f"cuda {release}"
        if release not in compilers and release not in headers:
            report.add_unchecked(subject, "neither conda-forge nor PyPI has its compiler")
            continue
        with report.catch_fetch_errors(f"{subject} gpu-archs, max-cxx-standard"):
            if release in compilers:
                _check_tool(subject, entry, compilers[release], "nvcc", report)
            elif release in legacy_wheels:
                _check_tool(subject, entry, legacy_wheels[release], "ptxas", report)
            else:
                report.add_unchecked(
                    f"{subject} gpu-archs, max-cxx-standard", "no package has nvcc"
                )
        with report.catch_fetch_errors(f"{subject} max-gcc, max-clang"):
            if release in headers:
                _check_header(subject, entry, headers[release], report)
            else:
                report.add_unchecked(
                    f"{subject} max-gcc, max-clang", "no package has host_config.h"
                )
    report.add_unchecked("cuda driver, least-driver", "only the release notes state them")


def _check_tool(
    subject: str, entry: TableEntry, package: Package, tool: str, report: CheckReport
) -> None:
    # --list-gpu-code would omit the architectures with an a or f suffix.
    text = _get_help_text(package, tool)
    archs = {f"{major}.{minor}" for major, minor in re.findall(r"'sm_(\d+)(\d[a-z]?)'", text)}
    report.compare_values(f"{subject} gpu-archs", set(entry["gpu-archs"]), archs, str(package))
    if tool == "nvcc":
        max_standard = max(map(int, re.findall(r"'c\+\+(\d+)'", text)))
        table_value = entry["max-cxx-standard"]
        report.compare_values(
            f"{subject} max-cxx-standard", table_value, max_standard, str(package)
        )
    else:
        report.add_unchecked(f"{subject} max-cxx-standard", "no package has nvcc")


def _get_help_text(package: Package, tool: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        executable = Path(directory, tool)
        executable.write_bytes(package.read_files(rf"(^|/)bin/{tool}$")[0])
        executable.chmod(0o700)
        return subprocess.check_output([executable, "--help"], text=True, timeout=60)


def _check_header(subject: str, entry: TableEntry, package: Package, report: CheckReport) -> None:
    text = package.read_files(r"include/crt/host_config\.h$")[0].decode()
    max_gcc = int(extract_group(r"#if __GNUC__ > (\d+)", text))
    # Parse the condition, because the message can be outdated. The guard for Linux is last.
    max_clang = int(extract_group(r"(?s).*#if \(__clang_major__ >= (\d+)\)", text)) - 1
    report.compare_values(f"{subject} max-gcc", entry["max-gcc"], max_gcc, str(package))
    report.compare_values(f"{subject} max-clang", entry["max-clang"], max_clang, str(package))
