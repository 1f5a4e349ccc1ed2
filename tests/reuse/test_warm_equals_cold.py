"""The quick slice of the property test. `make campaign` runs longer campaigns."""

import pytest

from reuse.checkout import get_default_command
from reuse.execution import ScenarioRunner
from reuse.features import FEATURES
from reuse.generator import GeneratorOptions, generate_scenario
from reuse.model import Backend, Language
from reuse.reporting import format_failure_report

SEEDS = range(6)
OPTIONS = GeneratorOptions(quick=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_warm_and_cold_artifacts_are_identical(seed, toolchains, tmp_path):
    scenario = generate_scenario(seed, OPTIONS)
    result = ScenarioRunner(scenario, get_default_command(), toolchains, tmp_path).run_steps()
    assert not result.failures, format_failure_report(result, "--quick --keep")
    assert result.case_count == scenario.case_count


def test_seeds_cover_every_feature_backend_and_language():
    scenarios = [generate_scenario(seed, OPTIONS) for seed in SEEDS]
    assert {f for scenario in scenarios for f in scenario.get_edited_features(1)} == set(FEATURES)
    assert {scenario.backend for scenario in scenarios} == set(Backend)
    assert {lang for scenario in scenarios for lang in scenario.languages.values()} == set(Language)
