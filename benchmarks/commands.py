"""Usage: python -m benchmarks.commands [--small]. Times each command as its input grows.

The project only copies headers, so the times measure manybuild's overhead.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from benchmarks.tools import (
    MANYBUILD_COMMAND,
    measure_command,
    print_header,
    print_row,
    run_manybuild,
    use_benchmark_cache,
)
from manybuild.cache.directory import Cache
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.requests import PythonRequest

Commands = Iterator[tuple[str, list[str | Path]]]


def create_project(directory: Path, *, variant_count: int = 10, file_count: int = 1) -> Path:
    source = directory / "project"
    for index in range(file_count):
        (path := source / f"include/{index // 100}/{index}.h").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"int function_{index}(void);\n" * 100)
    sizes = [f"s{index}" for index in range(max(variant_count // 10, 1))]
    document = {
        "matrix": {
            "flavour": [f"f{index}" for index in range(min(variant_count, 10))],
            "size": sizes,
        },
        "build": {"backend": "script", "command": 'cp -r include/0 "$MANYBUILD_PREFIX/include"'},
        "package": {"name": "many", "version": "1", "outputs": ["archive"]},
    }
    (source / "manybuild.toml").write_bytes(msgspec.toml.encode(document))
    (source / ".gitignore").write_text("dist/\n")
    git = ["git", "-C", source, "-c", "user.name=benchmark", "-c", "user.email=", "-c", "gc.auto=0"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *command], check=True)
    return source


def list_matrix_commands(directory: Path, variant_count: int) -> Commands:
    source = create_project(directory, variant_count=variant_count)
    output_directory = source / "dist"
    yield "plan", ["plan", source]
    yield "explain", ["explain", source]
    yield "diff --base", ["diff", "--base", "HEAD", source]
    yield "lock", ["lock", source]
    yield "ci github", ["ci", "github", source, "--set=ci.install=./manybuild"]
    yield "image compose", ["image", "compose", source]
    yield "build", ["build", source]
    yield "build, unchanged", ["build", source]
    yield "report --html", ["report", output_directory, "--html", directory / "report.html"]
    yield "index", ["index", output_directory]
    yield "publish", ["publish", output_directory, "--project", source, "--to", directory / "site"]
    yield "clean", ["clean", source]


def list_checkout_commands(directory: Path, file_count: int) -> Commands:
    source = create_project(directory, variant_count=1, file_count=file_count)
    yield "doctor", ["doctor", source]
    yield "build", ["build", source]
    yield "build, unchanged", ["build", source]
    yield "shell", ["shell", source, "-c", "true"]
    yield "clean", ["clean", source]
    (source / "manybuild.toml").unlink()
    (source / "setup.py").write_text("from setuptools import setup\nsetup(name='many')\n")
    yield "init", ["init", source]


def print_scaling_table(
    unit: str, sizes: list[int], list_commands: Callable[[Path, int], Commands]
) -> None:
    rows: dict[str, list[str]] = {}
    for size in sizes:
        directory = Path(tempfile.mkdtemp(prefix="manybuild-commands-"))
        for title, arguments in list_commands(directory, size):
            # Otherwise a small input is only in the page cache, where deletion is far cheaper.
            os.sync()
            seconds, peak_megabytes = measure_command(*MANYBUILD_COMMAND, *arguments)
            rows.setdefault(title, []).append(f"{seconds:.2f} s, {peak_megabytes:.0f} MB")
        shutil.rmtree(directory)
    print_header("Command", *(f"{size:,} {unit}" for size in sizes))
    for title, cells in rows.items():
        print_row(f"`{title}`", *cells)
    print()


def print_startup_times(cache: Cache, directory: Path) -> None:
    request = PythonRequest(python="3.12", arch="x86_64", requires=("cibuildwheel",))
    cibuildwheel = EnvironmentManager(cache).install_environment(request) / "bin/cibuildwheel"
    source = create_project(directory, variant_count=1000)
    (directory / "setup.py").touch()  # In the project, it would add a python axis.
    commands = {
        "cibuildwheel --print-build-identifiers": [
            *(cibuildwheel, "--print-build-identifiers", "--platform=linux", directory)
        ],
        "plan, 1,000 variants": [*MANYBUILD_COMMAND, "plan", source],
        "cache": [*MANYBUILD_COMMAND, "cache"],
        "schema": [*MANYBUILD_COMMAND, "schema"],
        "completion": [*MANYBUILD_COMMAND, "completion", "bash"],
    }
    samples = [
        {title: measure_command(*command)[0] for title, command in commands.items()}
        for _ in range(7)
    ]
    medians = {title: statistics.median(sample[title] for sample in samples) for title in commands}
    print_header("Command", "Median of 7", "Ratio")
    for title, seconds in medians.items():
        print_row(
            f"`{title}`", f"{seconds:.2f} s", f"{seconds / next(iter(medians.values())):.1f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands")
    parser.add_argument("--small", action="store_true", help="skip the largest inputs")
    size_count = 2 if parser.parse_args().small else 3
    cache = use_benchmark_cache()
    with tempfile.TemporaryDirectory() as directory:
        run_manybuild("lock", create_project(Path(directory, "first")))  # Downloads are not timed.
        print_scaling_table("variants", [10, 1000, 10_000][:size_count], list_matrix_commands)
        print_scaling_table("files", [100, 10_000, 100_000][:size_count], list_checkout_commands)
        print_startup_times(cache, Path(directory))


if __name__ == "__main__":
    main()
