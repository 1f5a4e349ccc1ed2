"""Generate a project's first configuration."""

import datetime
import logging
import os
from pathlib import Path

from msgspec import Struct

from manybuild.cache.directory import Cache
from manybuild.config.load import read_toml
from manybuild.errors import ManybuildError, UsageError
from manybuild.init.generate import generate_config
from manybuild.plan.host import get_host
from manybuild.project.locate import Project, locate_project
from manybuild.project.metadata import read_metadata
from manybuild.toolchain import cuda, requests
from manybuild.toolchain.environments import EnvironmentManager

_EXISTING_CONFIG_HINT = (
    "Print the generated configuration with --dry-run, or write another file with --config."
)

_logger = logging.getLogger(__name__)


class InitResult(Struct, frozen=True, kw_only=True):
    file: Path | None  # None for a dry run.
    text: str
    variant_ids: tuple[str, ...]
    notes: tuple[str, ...]  # Items for the user to review.


def init_config(
    project: str | Path = ".", *, config: str | Path | None = None, dry_run: bool = False
) -> InitResult:
    """Generate a configuration from the build files of `project`, without executing them.

    Unless `dry_run`, write it to `config` (default: PROJECT/manybuild.toml), which must not exist.
    """
    located_project = locate_project(str(project))
    requested_path = Path(config) if config else None
    config_path = None if dry_run else _get_new_config_path(located_project, requested_path)
    _logger.info("scanning the build files in %s", located_project.directory)
    metadata = read_metadata(located_project.directory)
    builder, plan = generate_config(metadata, get_host(), datetime.date.today(), _is_cuda_available)
    text = builder.render_toml()
    if config_path:
        _write_new_file(config_path, text)
    return InitResult(
        file=config_path,
        text=text,
        variant_ids=tuple(variant.recipe.id for variant in plan.variants),
        notes=tuple(builder.notes),
    )


def _is_cuda_available(version: str) -> bool:
    request = requests.get_libraries_request(os.uname().machine, requests.HOST_GLIBC, version, ())
    try:
        return cuda.is_solvable(request, EnvironmentManager(Cache.from_environment()))
    except ManybuildError as error:  # `init` also works offline.
        _logger.info("cannot resolve CUDA %s: %s", version, error.message)
        return False


def _get_new_config_path(project: Project, requested_path: Path | None) -> Path:
    project.require_config_directory("a configuration", requested_path)
    config_path = (requested_path or project.directory / "manybuild.toml").absolute()
    if os.path.lexists(config_path):
        raise UsageError(
            f"{config_path} already exists, and init does not overwrite files",
            _EXISTING_CONFIG_HINT,
        )
    if config_path.name == "pyproject.toml":
        raise UsageError(
            f"cannot write {config_path}: init generates a standalone file, not a pyproject.toml",
            _EXISTING_CONFIG_HINT,
        )
    pyproject = project.directory / "pyproject.toml"
    if requested_path or not pyproject.exists():
        return config_path
    if "manybuild" in read_toml(pyproject).get("tool", ()):
        raise UsageError(f"{pyproject} already has a [tool.manybuild] table", _EXISTING_CONFIG_HINT)
    return config_path


def _write_new_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stream = path.open("xb")
    try:
        with stream:
            stream.write(text.encode())
    except BaseException:  # A partial file would make the next `init` fail.
        path.unlink()
        raise
