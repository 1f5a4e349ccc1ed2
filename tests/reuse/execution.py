"""Build a scenario warm and cold, and compare the artifacts."""

import itertools
import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from reuse.artifacts import Artifact, get_unit_name, list_differences
from reuse.checkout import Checkout, CommandError, remove_build_directories
from reuse.model import Scenario, Step, Variant
from reuse.project_files import render_external_files, render_project, sync_directory


class FailureKind(StrEnum):
    STALE = "stale"  # Warm differs from cold, and two cold builds agree.
    NONDETERMINISTIC = "nondeterministic"  # Two cold builds differ.
    VACUOUS = "vacuous"  # A comparison could not have detected a stale object.
    ERROR = "error"  # A command failed.


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str
    feature_names: tuple[str, ...] = ()


@dataclass
class ScenarioResult:
    """A case is one comparison of a warm artifact with its cold one."""

    scenario: Scenario
    case_count: int = 0
    cold_build_count: int = 0
    hit_count: int = 0  # In warm builds.
    failures: list[Failure] = field(default_factory=list)


def get_state_key(step: Step, variant: Variant) -> tuple[object, ...]:
    return (variant, *step.values.items())


class ScenarioRunner:
    def __init__(
        self, scenario: Scenario, command: list[str], cache_directory: Path, directory: Path
    ) -> None:
        self.scenario, self.command = scenario, command
        self.cache_directory, self.directory = cache_directory, directory
        self.external_directory = directory / "external"
        self.project_name = f"reuse-{secrets.token_hex(4)}"
        self.result = ScenarioResult(scenario)
        self.cold_artifacts: dict[tuple[object, ...], Artifact] = {}
        self.reproducible_members: set[str] = set()

    def run_steps(self) -> ScenarioResult:
        try:
            checkout = self.create_checkout("warm")
            self.run_initial_step(checkout)
            for step_index in range(1, len(self.scenario.steps)):
                self.run_warm_step(checkout, step_index)
            self.check_edits_have_effect()
            self.check_variants_differ(self.scenario.steps[1])
            if not self.result.hit_count:
                self.add_failure(FailureKind.VACUOUS, "no warm build had a cache hit")
        except CommandError as error:
            self.add_failure(FailureKind.ERROR, str(error))
        finally:
            remove_build_directories(self.cache_directory, self.project_name)
        return self.result

    def run_initial_step(self, checkout: Checkout) -> None:
        step, variant = self.scenario.steps[0], self.scenario.variants[0]
        self.cold_artifacts[get_state_key(step, variant)] = self.build_cold(step, variant, checkout)
        for feature in self.scenario.features:
            if feature.shell_command:
                checkout.run_shell(variant, feature.shell_command)

    def run_warm_step(self, checkout: Checkout, step_index: int) -> None:
        self.write_project(checkout, self.scenario.steps[step_index])
        warm_results = checkout.build_variants(*self.scenario.variants)
        for variant in self.scenario.variants:
            self.result.hit_count += warm_results[variant.name].hit_count
            self.compare_with_cold(warm_results[variant.name].artifact, step_index, variant)

    def create_checkout(self, directory_name: str) -> Checkout:
        root = self.directory / directory_name
        return Checkout(self.command, self.cache_directory, root, self.project_name)

    def write_project(self, checkout: Checkout, step: Step) -> None:
        files = render_project(self.scenario, step, self.external_directory)
        sync_directory(checkout.source_directory, files, step.preserves_mtime)
        external_files = render_external_files(self.scenario, step)
        sync_directory(self.external_directory, external_files, step.preserves_mtime)

    def build_cold(
        self, step: Step, variant: Variant, checkout: Checkout | None = None
    ) -> Artifact:
        """Build `variant` alone in `checkout`, which must be unused, or else in a new one."""
        checkout = checkout or self.create_checkout(f"cold-{self.result.cold_build_count}")
        self.result.cold_build_count += 1
        self.write_project(checkout, step)
        result = checkout.build_variants(variant)[variant.name]
        if result.hit_count:
            self.add_failure(FailureKind.VACUOUS, f"a cold build had {result.hit_count} cache hits")
        return result.artifact

    def get_cold_artifact(self, step: Step, variant: Variant) -> Artifact:
        key = get_state_key(step, variant)
        if key not in self.cold_artifacts:
            self.cold_artifacts[key] = self.build_cold(step, variant)
        return self.cold_artifacts[key]

    def compare_with_cold(self, warm_artifact: Artifact, step_index: int, variant: Variant) -> None:
        step = self.scenario.steps[step_index]
        cold_artifact = self.get_cold_artifact(step, variant)
        self.result.case_count += 1
        if not (differences := list_differences(warm_artifact, cold_artifact)):
            return
        kind, message = FailureKind.STALE, f"warm and cold differ in {', '.join(differences)}"
        if not self.reproducible_members.issuperset(differences):
            if cold_differences := list_differences(cold_artifact, self.build_cold(step, variant)):
                kind = FailureKind.NONDETERMINISTIC
                message += f"; two cold builds differ in {', '.join(cold_differences)}"
            else:
                self.reproducible_members.update(differences)
        names = [name for name in map(get_unit_name, differences) if name in step.values]
        self.add_failure(kind, f"step {step_index}, variant {variant.name}: {message}", *names)

    def get_cold_unit_digests(self, name: str, step: Step, variant: Variant) -> list[str]:
        return self.get_cold_artifact(step, variant).get_unit_digests(name)

    def check_edits_have_effect(self) -> None:
        steps, variant = self.scenario.steps, self.scenario.variants[0]
        for index in range(1, len(steps)):
            for feature in self.scenario.get_edited_features(index):
                previous_digests = self.get_cold_unit_digests(
                    feature.name, steps[index - 1], variant
                )
                if previous_digests == self.get_cold_unit_digests(
                    feature.name, steps[index], variant
                ):
                    message = f"step {index}: the edit of {feature.name} has no effect"
                    self.add_failure(FailureKind.VACUOUS, message, feature.name)

    def check_variants_differ(self, step: Step) -> None:
        for name in sorted(self.scenario.variant_dependent_features):
            for first, second in itertools.pairwise(self.scenario.variants):
                digests = [self.get_cold_unit_digests(name, step, v) for v in (first, second)]
                if digests[0] == digests[1]:
                    message = f"{name} is equal in variants {first.name} and {second.name}"
                    self.add_failure(FailureKind.VACUOUS, message, name)

    def add_failure(self, kind: FailureKind, message: str, *feature_names: str) -> None:
        self.result.failures.append(Failure(kind, message, feature_names))
