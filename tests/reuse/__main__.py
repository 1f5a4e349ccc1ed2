"""Run a campaign: compare warm and cold builds of the projects that a range of seeds generates."""

import argparse
import os
import resource
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from reuse.checkout import get_default_command
from reuse.execution import ScenarioResult, ScenarioRunner
from reuse.generator import GeneratorOptions, generate_scenario, get_project_kinds
from reuse.model import Backend, Scenario
from reuse.reporting import describe_toolchain, format_failure_report, format_summary


def parse_seeds(text: str) -> list[int]:
    bounds = (item.partition("-") for item in text.split(","))
    return [seed for first, _, last in bounds for seed in range(int(first), int(last or first) + 1)]


def parse_list(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def parse_backends(text: str) -> tuple[Backend, ...]:
    return tuple(map(Backend, parse_list(text)))


def create_parser() -> argparse.ArgumentParser:
    defaults = GeneratorOptions()
    default_cache = os.environ.get("MANYBUILD_TEST_CACHE") or "~/.cache/manybuild-tests"
    parser = argparse.ArgumentParser(prog="python -m reuse", description=__doc__)
    selection = parser.add_mutually_exclusive_group(required=True)
    selection.add_argument("--seeds", type=parse_seeds, help="seeds and ranges, as in 3,10-19")
    selection.add_argument("--cases", type=int, help="run consecutive seeds up to this case count")
    add_argument = parser.add_argument
    add_argument("--first-seed", type=int, default=0, help="the first seed for --cases")
    add_argument("--workers", type=int, default=1, help="the number of projects built at once")
    add_argument("--max-cpu-seconds", type=float, help="start no project after this much CPU time")
    add_argument("--executable", help="the manybuild to test (default: this interpreter's)")
    add_argument(
        "--cache", type=Path, default=default_cache, help="MANYBUILD_CACHE, for toolchains"
    )
    add_argument(
        "--keep", action="store_true", help="keep the sources and artifacts of failed projects"
    )
    add_argument("--quick", action="store_true", help="generate the test suite's scenarios")
    add_argument(
        "--toolchain-source", choices=("managed", "system"), default=defaults.toolchain_source
    )
    add_argument(
        "--compilers", type=parse_list, help="as in gcc-14,clang-19 (default for system: gcc)"
    )
    add_argument("--pythons", type=parse_list, default=defaults.pythons, help="as in 3.12,3.13")
    add_argument("--cuda", default=defaults.cuda_version, help="a CUDA version, or none")
    add_argument(
        "--backends", type=parse_backends, default=defaults.backends, help="as in script,cmake"
    )
    return parser


def create_generator_options(arguments: argparse.Namespace) -> GeneratorOptions:
    is_system = arguments.toolchain_source == "system"
    return GeneratorOptions(
        quick=arguments.quick,
        toolchain_source=arguments.toolchain_source,
        compilers=arguments.compilers or (("gcc",) if is_system else GeneratorOptions.compilers),
        pythons=arguments.pythons,
        cuda_version=None if arguments.cuda == "none" else arguments.cuda,
        backends=arguments.backends,
    )


def format_runner_arguments(options: GeneratorOptions, executable: str | None) -> str:
    arguments = [
        "--keep",
        f"--toolchain-source={options.toolchain_source}",
        f"--compilers={','.join(options.compilers)}",
        f"--pythons={','.join(options.pythons)}",
        f"--cuda={options.cuda_version or 'none'}",
        f"--backends={','.join(options.backends)}",
    ]
    if options.quick:
        arguments.append("--quick")
    if executable:
        arguments.append(f"--executable={executable}")
    return shlex.join(arguments)


def generate_scenarios(
    arguments: argparse.Namespace, options: GeneratorOptions
) -> Iterator[Scenario]:
    if arguments.seeds is not None:
        yield from (generate_scenario(seed, options) for seed in arguments.seeds)
        return
    seed, case_count = arguments.first_seed, 0
    while case_count < arguments.cases:
        yield (scenario := generate_scenario(seed, options))
        seed += 1
        case_count += scenario.case_count


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_scenario(scenario: Scenario, arguments: argparse.Namespace) -> ScenarioResult | None:
    """Return None, without building, if the campaign has exceeded `--max-cpu-seconds`."""
    if arguments.max_cpu_seconds and get_cpu_seconds() > arguments.max_cpu_seconds:
        return None
    command = [arguments.executable] if arguments.executable else get_default_command()
    directory = Path(tempfile.mkdtemp(prefix=f"manybuild-reuse-{scenario.seed}-"))
    cache_directory = arguments.cache.expanduser().resolve()
    result = None
    try:
        result = ScenarioRunner(scenario, command, cache_directory, directory).run_steps()
    finally:
        if arguments.keep and result and result.failures:
            print(f"seed {scenario.seed}: kept {directory}", flush=True)
        else:
            shutil.rmtree(directory)
    return result


def run_campaign() -> int:
    parser = create_parser()
    arguments = parser.parse_args()
    options = create_generator_options(arguments)
    if not get_project_kinds(options):
        parser.error(f"--compilers={','.join(options.compilers)} names neither gcc nor clang")
    runner_arguments = format_runner_arguments(options, arguments.executable)
    scenarios = list(generate_scenarios(arguments, options))
    results = []
    executor = ThreadPoolExecutor(arguments.workers)
    try:
        futures = [executor.submit(run_scenario, scenario, arguments) for scenario in scenarios]
        for result in filter(None, (future.result() for future in as_completed(futures))):
            results.append(result)
            print(
                f"[{len(results)}/{len(scenarios)}] seed {result.scenario.seed} "
                f"({describe_toolchain(result.scenario)}): {len(result.failures)} failures; "
                f"total {sum(r.case_count for r in results)} cases, {get_cpu_seconds():.0f} s CPU",
                flush=True,
            )
            if result.failures:
                print(format_failure_report(result, runner_arguments), flush=True)
    finally:
        executor.shutdown(cancel_futures=True)
        print(format_summary(results, get_cpu_seconds()))
    return 1 if any(result.failures for result in results) else 0


if __name__ == "__main__":
    sys.exit(run_campaign())
