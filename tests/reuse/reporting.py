"""Format the failures of a scenario and the totals of a campaign."""

from collections import Counter, defaultdict

from reuse.execution import ScenarioResult
from reuse.features import FEATURES
from reuse.model import Scenario


def describe_toolchain(scenario: Scenario) -> str:
    description = f"{scenario.backend}, {scenario.compiler or 'gcc'}"
    return f"{description}, cuda-{scenario.cuda_version}" if scenario.cuda_version else description


def describe_step(scenario: Scenario, step_index: int) -> str:
    previous, step = scenario.steps[step_index - 1], scenario.steps[step_index]
    edits = ", ".join(
        f"{feature.name} {previous.values[feature.name]} -> {step.values[feature.name]}"
        for feature in scenario.get_edited_features(step_index)
    )
    return f"step {step_index} edits{' (mtime preserved)' if step.preserves_mtime else ''}: {edits}"


def format_failure_report(result: ScenarioResult, runner_arguments: str) -> str:
    """`runner_arguments` are the options, other than the seed, that determined the scenario."""
    scenario = result.scenario
    features = ", ".join(f"{name} ({language})" for name, language in scenario.languages.items())
    lines = [
        f"seed {scenario.seed}: {describe_toolchain(scenario)}, {' '.join(scenario.common_flags)}",
        f"features: {features}",
        f"differ by variant: {', '.join(sorted(scenario.variant_dependent_features)) or 'none'}",
        *(describe_step(scenario, index) for index in range(1, len(scenario.steps))),
        *(f"{failure.kind}: {failure.message}" for failure in result.failures),
        f"reproduce: make campaign ARGS='--seeds {scenario.seed} {runner_arguments}'",
    ]
    return "\n  ".join(lines)


def format_case_counts(results: list[ScenarioResult]) -> list[str]:
    counts = defaultdict(Counter, feature=Counter({feature.name: 0 for feature in FEATURES}))
    for result in results:
        scenario = result.scenario
        categories = {
            "backend": [scenario.backend],
            "compiler": [scenario.compiler or "gcc"],
            "language": set(scenario.languages.values()),
            "feature": scenario.languages,
        }
        for category, names in categories.items():
            counts[category].update(dict.fromkeys(names, result.case_count))
    return [
        f"cases by {category}: " + ", ".join(f"{name} {n}" for name, n in sorted(counter.items()))
        for category, counter in sorted(counts.items())
    ]


def format_failure_counts(results: list[ScenarioResult]) -> list[str]:
    seeds = defaultdict(list)
    for result in results:
        for failure in result.failures:
            for name in failure.feature_names or ["no feature"]:
                seeds[failure.kind, name].append(result.scenario.seed)
    return [
        f"{kind}, {name}: {len(values)} (seeds {', '.join(map(str, sorted(set(values))))})"
        for (kind, name), values in sorted(seeds.items())
    ]


def format_summary(results: list[ScenarioResult], cpu_seconds: float) -> str:
    case_count = sum(result.case_count for result in results)
    totals = (
        f"{case_count} cases in {len(results)} projects, "
        f"{sum(result.cold_build_count for result in results)} cold builds, "
        f"{sum(result.hit_count for result in results)} warm cache hits, "
        f"{sum(len(result.failures) for result in results)} failures; "
        f"{cpu_seconds:.0f} s of CPU, {cpu_seconds / max(case_count, 1):.2f} s per case"
    )
    return "\n".join([*format_case_counts(results), *format_failure_counts(results), totals])
