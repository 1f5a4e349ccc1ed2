"""Load a project, and plan the selected variants of its matrix."""

import datetime
import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, structs

from manybuild.api.events import NoticeHandler, ignore_event
from manybuild.config import load
from manybuild.config.model import Config, Layer
from manybuild.config.overrides import parse_override
from manybuild.errors import UsageError, format_truncated_list
from manybuild.plan import matrix
from manybuild.plan.host import get_host
from manybuild.plan.matrix import Plan
from manybuild.plan.miscompilations import list_recipe_warnings
from manybuild.plan.recipe import Recipe
from manybuild.plan.row import HostInfo
from manybuild.plan.shards import split_into_shards
from manybuild.project.locate import Project, locate_project
from manybuild.project.metadata import ProjectMetadata, read_metadata
from manybuild.util.redaction import strip_url_credentials
from manybuild.util.run_cache import open_run_cache
lazy from manybuild.api.local import create_local_config
lazy from manybuild.config import build_times

_logger = logging.getLogger(__name__)


class LocalOptions(Struct, frozen=True, kw_only=True):
    """Plan one variant, for a Python environment and the GPUs of this host (`--local`)."""

    python: str | Path | None = None  # Default: the interpreter of the active environment.
    gpu_archs: Sequence[str] = ()  # Default: the architectures of this host's GPUs.

    def __post_init__(self) -> None:
        freeze_sequences(self, "gpu_archs")


class PlanOptions(Struct, frozen=True, kw_only=True):
    """A project, its configuration, and a subset of its variants."""

    project: str | Path = "."  # A directory, an sdist or a git URL.
    config: str | Path | None = None  # Default: the project's configuration.
    overrides: Sequence[str] = ()  # `TABLE.KEY=VALUE`, as for `--set`.
    only: Sequence[str] = ()  # Globs of variant ids. Default: all variants.
    shard: tuple[int, int] | None = None  # The 1-based shard number, and the shard count.
    nightly: bool = False
    local: LocalOptions | None = None

    def __post_init__(self) -> None:
        freeze_sequences(self, "overrides", "only")
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise UsageError(f"invalid shard {self.shard}: expected (I, N) with I from 1 to N")

    @property
    def config_file(self) -> Path | None:
        return Path(self.config) if self.config else None

    def format_project_arguments(self) -> list[str]:
        """Return the command-line arguments for this project and settings, without credentials."""
        arguments = [] if str(self.project) == "." else [str(self.project)]
        if self.config:
            arguments += ["--config", str(self.config)]
        for assignment in self.overrides:
            arguments += ["--set", assignment]
        return [strip_url_credentials(argument) for argument in arguments]


def freeze_sequences(options: Struct, *field_names: str) -> None:
    """Convert the fields `field_names` of `options` to tuples. A string or path is one item."""
    for name in field_names:
        value = getattr(options, name)
        items = (value,) if isinstance(value, str | Path) else tuple(value)
        structs.force_setattr(options, name, items)


class MatrixSelection(Struct, frozen=True, kw_only=True):
    """A loaded project, with the plan of its whole matrix and of the selected variants."""

    project: Project
    config: Config
    metadata: ProjectMetadata
    full_plan: Plan
    selected_plan: Plan
    lock_file: Path

    @property
    def times_file(self) -> Path:
        return self.lock_file.with_name(build_times.BUILD_TIMES_FILENAME)

    @property
    def recipes(self) -> list[Recipe]:
        """The recipe of each selected variant."""
        return [variant.recipe for variant in self.selected_plan.variants]

    @property
    def warnings(self) -> dict[str, list[str]]:
        """The known miscompilations of each selected variant's compiler, by variant id."""
        return {recipe.id: list_recipe_warnings(recipe) for recipe in self.recipes}

    def require_single_variant(self, message: str) -> None:
        """Raise `UsageError` with `message` unless exactly one variant is selected."""
        if len(self.recipes) != 1:
            ids = format_truncated_list((recipe.id for recipe in self.recipes), 10)
            raise UsageError(message, f"Select one with --only: {ids}.")


def plan_matrix(
    options: PlanOptions | None = None, *, on_event: NoticeHandler = ignore_event
) -> MatrixSelection:
    """Load the project of `options`, and plan the variants that it selects for this host.

    `on_event` receives the axes selected for `options.local`. Raise `UsageError` if the project
    or its configuration is invalid.
    """
    return plan_matrix_for_host(options or PlanOptions(), get_host(), on_event=on_event)


@open_run_cache(inherit=True)
def plan_matrix_for_host(
    options: PlanOptions, host: HostInfo, *, on_event: NoticeHandler = ignore_event
) -> MatrixSelection:
    """Load the project of `options`, and plan the variants that it selects for `host`."""
    config_file = options.config_file
    # Report errors in the options before fetching a repository.
    explicit_config = config_file and load.load_config(Path(), config_file)
    override_layers = [parse_override(assignment) for assignment in options.overrides]
    project = locate_project(str(options.project))
    config = explicit_config or load.load_config(project.directory)
    _logger.info("project directory: %s; configuration: %s", project.directory, config.file)
    metadata = read_metadata(project.directory)
    if options.nightly:
        override_layers.append(Layer(origin="--nightly", set={"package.nightly": True}))
    config = structs.replace(config, layers=(*config.layers, *override_layers))
    if local := options.local:
        config, torch = create_local_config(
            config, metadata, local.python, local.gpu_archs, on_event
        )
        host = structs.replace(host, torch=torch)
    config_directory = config_file.absolute().parent if config_file else project.directory

    if options.shard:
        times_file = config_directory / build_times.BUILD_TIMES_FILENAME
        full_plan, selected_plan = _plan_shard(
            config, metadata, host, options.only, options.shard, times_file
        )
    else:
        full_plan = _create_plan(config, metadata, host)
        selected_plan = full_plan.filter_by_id(options.only)
    _logger.info(
        "selected %d of %d variants for %s; %d skipped",
        len(selected_plan.variants),
        len(full_plan.variants),
        host.arch,
        len(full_plan.skipped),
    )
    return MatrixSelection(
        project=project,
        config=config,
        metadata=metadata,
        full_plan=full_plan,
        selected_plan=selected_plan,
        lock_file=config_directory / "manybuild.lock",
    )


def _create_plan(config: Config, metadata: ProjectMetadata, host: HostInfo) -> Plan:
    return matrix.create_plan(config, metadata, host=host, today=datetime.date.today())


def _plan_shard(
    config: Config,
    metadata: ProjectMetadata,
    host: HostInfo,
    globs: Sequence[str],
    shard: tuple[int, int],
    times_file: Path,
) -> tuple[Plan, Plan]:
    """Return the full plan, and the plan of `shard` among the variants that match `globs`."""
    # Hosts of different architectures must compute identical shards, so all plan as one host.
    is_multi_arch = any("arch" in table for table in config.matrices)
    reference_host = structs.replace(
        host, local_variant_ids=frozenset(), arch="x86_64" if is_multi_arch else host.arch
    )
    full_plan = _create_plan(config, metadata, reference_host)
    shard_number, shard_count = shard
    all_shards = split_into_shards(
        full_plan.filter_by_id(globs).variants,
        shard_count,
        build_times.read_build_times(times_file),
    )
    shard_variants = all_shards[shard_number - 1] if shard_number <= len(all_shards) else []
    shard_ids = frozenset(variant.recipe.id for variant in shard_variants)
    if any(variant.recipe.arch != host.arch for variant in shard_variants):
        shard_host = structs.replace(host, local_variant_ids=shard_ids)
        full_plan = _create_plan(config, metadata, shard_host)
    variants = [variant for variant in full_plan.variants if variant.recipe.id in shard_ids]
    return full_plan, Plan(variants, full_plan.filter_by_id(globs).skipped)
