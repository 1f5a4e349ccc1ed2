"""Usage: python -m benchmarks [PROJECT ...]. Times builds, and prints a Markdown table."""

import argparse
import json
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from benchmarks.cases import CASES, download_sdist
from benchmarks.loop import SerialLoop
from benchmarks.rattler_build import RattlerBuild
from benchmarks.tools import print_header, print_row, run_manybuild, use_benchmark_cache
from manybuild.api import plan_matrix
from manybuild.cache.directory import Cache
from manybuild.cli import selection
from manybuild.compile.limits import get_usable_core_count
from manybuild.project.locate import locate_project
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.requests import CondaRequest

BASELINE_NAMES = ("Serial loop", "Loop with ccache", "rattler-build")


@dataclass
class Timings:
    baseline_seconds: dict[str, float]
    cold_seconds: float
    cpu_seconds: float  # The entire cold build.
    compiler_seconds: float  # CPU time of the cold build's compilers and linkers.
    incremental_seconds: float | None
    noop_seconds: float


def measure_time(function: Callable[[], object]) -> tuple[float, float]:
    """Call `function`, and return its wall time and its child processes' CPU time, in seconds."""

    def get_child_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start_time, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
    function()
    return time.perf_counter() - start_time, get_child_cpu_seconds() - start_cpu_seconds


def install_tool(name: str, environments: EnvironmentManager) -> Path:
    request = CondaRequest(part="peer", platform="linux-64", glibc="2.28", specs=(name,))
    return environments.install_prefix(request) / "bin" / name


def time_baselines(
    name: str, project_args: list[str | Path], cache: Cache, work_directory: Path
) -> dict[str, float]:
    case, source, environments = CASES[name], work_directory / "src", EnvironmentManager(cache)
    parser = argparse.ArgumentParser()
    selection.add_arguments(parser)
    arguments = parser.parse_args(list(map(str, project_args)))
    project_selection = plan_matrix(selection.parse_plan_options(arguments))
    loop = SerialLoop(
        project_selection.recipes, project_selection.metadata, environments, work_directory / "loop"
    )
    baselines: list[Callable[[], None]] = [lambda: loop.build_all_wheels(source, case.test_code)]
    if case.conda_build_requires:
        ccache = install_tool("ccache", environments)
        ccache_loop = SerialLoop(
            project_selection.recipes,
            project_selection.metadata,
            environments,
            work_directory / "cached",
            ccache,
        )
        rattler = RattlerBuild(
            install_tool("rattler-build", environments),
            case,
            source,
            work_directory / "conda",
            cache.root / "rattler",
        )
        rattler.warm_cache()
        baselines += [
            lambda: ccache_loop.build_all_wheels(source, case.test_code),
            rattler.build_packages,
        ]
    seconds = {
        title: measure_time(baseline)[0]
        for title, baseline in zip(BASELINE_NAMES, baselines, strict=False)
    }
    if case.conda_build_requires:
        subprocess.run([ccache, "--show-stats"], env=ccache_loop.env, stdout=sys.stderr, check=True)
    return seconds


def benchmark_project(name: str, cache: Cache, work_directory: Path) -> Timings:
    case, source, config = CASES[name], work_directory / "src", work_directory / "manybuild.toml"
    shutil.copytree(
        locate_project(str(download_sdist(name, cache.root / "sdists"))).directory, source
    )
    document = {
        "matrix": {"python": case.python_versions, **case.axes},
        "test": {"command": f"python -c {shlex.quote(case.test_code)}"},
        **case.settings,
    }
    config.write_bytes(msgspec.toml.encode(document))
    project_args = [source, "--config", config]
    build_args = ["build", *project_args, "-o", work_directory / "dist"]

    # `lock` downloads toolchains and build requirements, which is excluded from all timings.
    run_manybuild("lock", *project_args)
    run_manybuild("clean", source, "--compile-cache")
    baseline_seconds = time_baselines(name, project_args, cache, work_directory)
    cold_seconds, cpu_seconds = measure_time(
        lambda: print(run_manybuild(*build_args, "--profile"), file=sys.stderr)
    )
    events = json.loads((work_directory / "dist/logs/profile.json").read_bytes())["traceEvents"]
    compiler_seconds = sum(event["args"].get("cpu", 0) for event in events)
    noop_seconds, _ = measure_time(lambda: run_manybuild(*build_args))
    incremental_seconds = None
    if case.edited_file:
        (file := source / case.edited_file).write_bytes(
            file.read_bytes() + b"\nint benchmark_edit;\n"
        )
        incremental_seconds, _ = measure_time(lambda: run_manybuild(*build_args))
    return Timings(
        baseline_seconds,
        cold_seconds,
        cpu_seconds,
        compiler_seconds,
        incremental_seconds,
        noop_seconds,
    )


def format_timing_cells(timings: Timings) -> list[str]:
    def format_ratio(seconds: float | None, numerator: float, denominator: float) -> str:
        return f"{seconds:.1f} s, {numerator / denominator:.1f}x" if seconds else "-"

    baseline_seconds = [timings.baseline_seconds.get(title) for title in BASELINE_NAMES]
    serial_seconds = timings.baseline_seconds[BASELINE_NAMES[0]]
    core_count = get_usable_core_count()
    return [
        f"{timings.cold_seconds:.1f} s",
        *(
            format_ratio(seconds, seconds or 0, timings.cold_seconds)
            for seconds in baseline_seconds
        ),
        *(
            format_ratio(seconds, serial_seconds, seconds or 1)
            for seconds in (timings.incremental_seconds, timings.noop_seconds)
        ),
        f"{timings.cold_seconds * core_count / timings.compiler_seconds - 1:.0%}",
        f"{timings.cpu_seconds / timings.cold_seconds / core_count:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("projects", nargs="*", help=f"any of {', '.join(CASES)}")
    names = parser.parse_args().projects or [name for name in CASES if name != "causal-conv1d"]
    if unknown_names := set(names) - set(CASES):
        parser.error(f"unknown project {unknown_names.pop()}")
    cache = use_benchmark_cache()
    print_header(
        "Project", "Cold", *BASELINE_NAMES, "After an edit", "Unchanged", "Over the limit", "Busy"
    )
    held_out_timings = []
    for name in names:
        work_directory = Path(tempfile.mkdtemp(prefix=f"manybuild-{name}-"))
        timings, case = benchmark_project(name, cache, work_directory), CASES[name]
        title = f"{name} {case.version}"
        if case.is_held_out:
            title += " *"
            held_out_timings.append(timings)
        print_row(title, *format_timing_cells(timings))
        shutil.rmtree(work_directory)  # After a failure, the directory and its logs are retained.
    if held_out_timings:
        means = (
            statistics.geometric_mean(
                t.baseline_seconds[p] / t.cold_seconds for t in held_out_timings
            )
            for p in BASELINE_NAMES
        )
        print_row("Geometric mean of *", "", *(f"{mean:.1f}x" for mean in means), *[""] * 4)


if __name__ == "__main__":
    main()
