"""Derive a scenario from a seed."""

import random
from dataclasses import dataclass

from reuse.features import FEATURES
from reuse.model import (
    WHEEL_BACKENDS,
    Backend,
    CompilerFamily,
    Feature,
    Language,
    Scenario,
    Step,
    Variant,
)

VARIANT_NAMES = ("alpha", "beta", "gamma")
MIN_FEATURE_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class GeneratorOptions:
    """With the seed, these determine the scenario. `quick` selects the test suite's scenarios."""

    quick: bool = False
    toolchain_source: str = "managed"
    compilers: tuple[str, ...] = ("gcc-13", "gcc-14", "clang-19")
    pythons: tuple[str, ...] = ("3.12", "3.13")
    cuda_version: str | None = "12.8"
    backends: tuple[Backend, ...] = tuple(Backend)


@dataclass(frozen=True)
class ProjectKind:
    """`weight` is the relative frequency in a campaign, and is lower for slower builds."""

    backend: Backend
    compiler_family: CompilerFamily
    weight: int
    uses_cuda: bool = False
    quick_variant_count: int = 1

    def supports_feature(self, feature: Feature) -> bool:
        return (
            self.backend in feature.backends
            and self.compiler_family in feature.compiler_families
            and (self.uses_cuda or Language.CUDA not in feature.languages)
        )


PROJECT_KINDS = (
    ProjectKind(Backend.SCRIPT, CompilerFamily.GCC, weight=49),
    ProjectKind(Backend.SCRIPT, CompilerFamily.CLANG, weight=18, quick_variant_count=2),
    ProjectKind(Backend.SCRIPT, CompilerFamily.GCC, weight=6, uses_cuda=True),
    ProjectKind(Backend.CMAKE, CompilerFamily.GCC, weight=12),
    ProjectKind(Backend.SETUPTOOLS, CompilerFamily.GCC, weight=6),
    ProjectKind(Backend.MESON, CompilerFamily.GCC, weight=4, quick_variant_count=2),
    ProjectKind(Backend.CMAKE, CompilerFamily.CLANG, weight=2),
    ProjectKind(Backend.SETUPTOOLS, CompilerFamily.CLANG, weight=2),
    ProjectKind(Backend.MESON, CompilerFamily.CLANG, weight=1),
)


def get_compilers(kind: ProjectKind, options: GeneratorOptions) -> list[str]:
    return [name for name in options.compilers if name.startswith(kind.compiler_family)]


def get_project_kinds(options: GeneratorOptions) -> list[ProjectKind]:
    return [
        kind
        for kind in PROJECT_KINDS
        if kind.backend in options.backends
        and get_compilers(kind, options)
        and (options.cuda_version or not kind.uses_cuda)
    ]


def get_specific_features(kind: ProjectKind) -> list[Feature]:
    """Return the features of `kind` that the first, and fastest, project kind lacks."""
    return [
        feature
        for feature in FEATURES
        if kind.supports_feature(feature) and not PROJECT_KINDS[0].supports_feature(feature)
    ]


def sample_features(rng: random.Random, kind: ProjectKind) -> list[Feature]:
    """Return most of the specific features of `kind`, which is rare, and some general ones."""
    specific_features = get_specific_features(kind)
    general_features = [
        f for f in FEATURES if kind.supports_feature(f) and f not in specific_features
    ]
    selection = rng.sample(
        specific_features, len(specific_features) // 2 + 1 if specific_features else 0
    )
    return selection + rng.sample(general_features, max(1, MIN_FEATURE_COUNT - len(selection)))


def get_quick_features(kind: ProjectKind) -> list[Feature]:
    """Return the features that no earlier project kind supports, or else all specific ones."""
    previous_kinds = PROJECT_KINDS[: PROJECT_KINDS.index(kind)]
    return [
        feature
        for feature in FEATURES
        if kind.supports_feature(feature)
        and not any(other.supports_feature(feature) for other in previous_kinds)
    ] or get_specific_features(kind)


def edit_values(
    rng: random.Random, values: dict[str, int], features: list[Feature]
) -> dict[str, int]:
    """Return a copy of `values` with another value for each of `features`."""
    return values | {
        f.name: (values[f.name] + rng.randrange(1, f.value_count)) % f.value_count for f in features
    }


def generate_states(
    rng: random.Random, features: list[Feature], quick: bool
) -> list[dict[str, int]]:
    """Return the feature values of each step. Returning to a state needs no new cold build."""
    initial_values = {feature.name: rng.randrange(feature.value_count) for feature in features}
    if quick:
        return [initial_values, edit_values(rng, initial_values, features)]
    # Edit every feature once, in two groups: one edit can invalidate what another leaves stale.
    shuffled_features = rng.sample(features, len(features))
    split_index = rng.randrange(1, len(features))
    second_values = edit_values(rng, initial_values, shuffled_features[:split_index])
    third_values = edit_values(rng, second_values, shuffled_features[split_index:])
    # Each of the six transitions between the three states occurs once.
    return [
        initial_values,
        second_values,
        third_values,
        initial_values,
        third_values,
        second_values,
        initial_values,
    ]


def generate_scenario(seed: int, options: GeneratorOptions) -> Scenario:
    rng = random.Random(seed)
    kinds = get_project_kinds(options)
    if options.quick:
        kind = kinds[seed % len(kinds)]
        features = get_quick_features(kind)
        variant_count = kind.quick_variant_count
    else:
        (kind,) = rng.choices(kinds, [kind.weight for kind in kinds])
        features = sample_features(rng, kind)
        variant_count = 2 if kind.uses_cuda else 3
    compilers = get_compilers(kind, options)
    compiler = compilers[0] if options.quick else rng.choice(compilers)
    pythons = options.pythons if kind.backend in WHEEL_BACKENDS else (None,)
    return Scenario(
        seed=seed,
        backend=kind.backend,
        compiler=compiler if "-" in compiler else None,
        toolchain_source=options.toolchain_source,
        cuda_version=options.cuda_version if kind.uses_cuda else None,
        common_flags=rng.choice((("-O0",), ("-O2",), ("-O2",), ("-O2", "-g"))),
        features=tuple(features),
        languages={feature.name: rng.choice(feature.languages) for feature in features},
        variant_dependent_features=frozenset(
            f.name for f in features if f.can_differ_by_variant and rng.random() < 0.4
        ),
        variants=tuple(
            Variant(name, pythons[index % len(pythons)])
            for index, name in enumerate(VARIANT_NAMES[:variant_count])
        ),
        steps=tuple(
            Step(values=values, preserves_mtime=rng.random() < 0.5)
            for values in generate_states(rng, features, options.quick)
        ),
    )
