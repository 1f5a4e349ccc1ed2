"""The data that features, backends and the scenario generator exchange."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

# Placeholders: the source root in a flag, and a directory outside the checkout in a setting.
SOURCE_ROOT = "@SOURCE_ROOT@"
EXTERNAL_ROOT = "@EXTERNAL_ROOT@"


class Backend(StrEnum):
    SCRIPT = "script"
    CMAKE = "cmake"
    SETUPTOOLS = "setuptools"
    MESON = "meson"


class Language(StrEnum):
    C = "c"
    CXX = "c++"
    ASSEMBLER = "assembler"
    CUDA = "cuda"


class CompilerFamily(StrEnum):
    GCC = "gcc"
    CLANG = "clang"


WHEEL_BACKENDS = (Backend.SETUPTOOLS, Backend.MESON)
SOURCE_SUFFIXES = {
    Language.C: ".c",
    Language.CXX: ".cpp",
    Language.ASSEMBLER: ".S",
    Language.CUDA: ".cu",
}


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A translation unit and its inputs. It becomes one archive member, named after its feature.

    The unit has a directory of its own, which is last on its include path. Keys of `files` are
    relative to that directory, and `setup_commands` run in it before the backend starts.
    `script_commands` run in the source root before the compile, with the unit's compiler in
    `$COMPILER`. `cmake_commands` follow the definition of the target, whose name is in `${UNIT}`.
    """

    source: str
    files: Mapping[str, str] = field(default_factory=dict)
    external_files: Mapping[str, str] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    setup_commands: tuple[str, ...] = ()
    script_commands: tuple[str, ...] = ()
    cmake_preamble: tuple[str, ...] = ()
    cmake_commands: tuple[str, ...] = ()
    meson_arguments: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One way in which an input reaches an object.

    `create_unit(value, directory)` must compile to different bytes for each `value` in
    `range(value_count)`. Edits and variant differences both change `value`.
    `shell_command` runs in `manybuild shell` between two warm builds.
    """

    name: str
    create_unit: Callable[[int, str], Unit]
    value_count: int = 4
    backends: tuple[Backend, ...] = tuple(Backend)
    languages: tuple[Language, ...] = (Language.C, Language.CXX)
    compiler_families: tuple[CompilerFamily, ...] = tuple(CompilerFamily)
    can_differ_by_variant: bool = True
    shell_command: str | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    python: str | None


@dataclass(frozen=True, kw_only=True)
class Step:
    """The value of each feature in one warm build. An edit may keep the file's old mtime."""

    values: Mapping[str, int]
    preserves_mtime: bool


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A project, its variants, and the sequence of states in which it is built.

    Step 0 builds only the first variant, and is that variant's cold build. Each later step builds
    all variants with what the earlier steps left, and yields one case for each.
    """

    seed: int
    backend: Backend
    compiler: str | None
    toolchain_source: str
    cuda_version: str | None
    common_flags: tuple[str, ...]
    features: tuple[Feature, ...]
    languages: Mapping[str, Language]
    variant_dependent_features: frozenset[str]
    variants: tuple[Variant, ...]
    steps: tuple[Step, ...]

    @property
    def case_count(self) -> int:
        return (len(self.steps) - 1) * len(self.variants)

    def get_value(self, feature: Feature, step: Step, variant: Variant) -> int:
        value = step.values[feature.name]
        if feature.name in self.variant_dependent_features:
            value += self.variants.index(variant)
        return value % feature.value_count

    def get_edited_features(self, step_index: int) -> list[Feature]:
        """Return the features whose value in step `step_index` differs from the previous step's."""
        previous, current = self.steps[step_index - 1], self.steps[step_index]
        return [f for f in self.features if previous.values[f.name] != current.values[f.name]]
