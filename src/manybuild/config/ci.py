"""The settings of a generated CI pipeline. They are not part of a Recipe or its hash."""

from typing import Annotated

from msgspec import Meta, field

from manybuild import DEFAULT_PYTHON_VERSION
from manybuild.config.sizes import Size
from manybuild.config.table import ConfigTable

_PositiveInt = Annotated[int, Meta(ge=1)]


class CiSettings(ConfigTable, frozen=True):
    install: Annotated[
        str,
        Meta(description="pip requirement for manybuild. Default: [`MANYBUILD_SOURCE`](ci.md)."),
    ] = ""
    runner: Annotated[
        str | tuple[str, ...],
        Meta(description="Runner label or labels for build jobs."),
    ] = ()
    gpu_runner: Annotated[
        str | tuple[str, ...],
        Meta(description="Runner labels for `test.gpu-command`. Default: none."),
    ] = ()
    timeout: Annotated[
        _PositiveInt | None,
        Meta(description="Build job timeout in minutes. Default: 360, and 180 on GitLab."),
    ] = None
    gpu_timeout: Annotated[_PositiveInt, Meta(description="GPU test job timeout in minutes.")] = 60
    image: Annotated[str, Meta(description="GitLab: the image that jobs run in.")] = (
        f"python:{DEFAULT_PYTHON_VERSION}"
    )
    python: Annotated[
        str,
        Meta(description="The runner's Python. Default: `python3`, which GitHub's jobs set up."),
    ] = ""
    before: Annotated[
        str, Meta(description="A shell command that prepares the runner for each job.")
    ] = ""
    env: Annotated[
        dict[str, str | int], Meta(description="Environment variables for manybuild in each job.")
    ] = field(default_factory=dict)
    secrets: Annotated[
        tuple[str, ...],
        Meta(description="Secrets for manybuild in build jobs, such as cache credentials."),
    ] = ()
    shards: Annotated[
        _PositiveInt | None,
        Meta(description="Number of build jobs. Default: one per group that shares object files."),
    ] = None
    cache_size: Annotated[
        Size | None,
        Meta(description="Object cache size that each job saves. Default: 8 GB across all jobs."),
    ] = None
    branches: Annotated[
        tuple[str, ...],
        Meta(description="Branches to build on push. Pull requests are always built."),
    ] = ("main", "master")
    tags: Annotated[tuple[str, ...], Meta(description="Tag patterns to build and publish.")] = (
        "v*",
    )
    publish: Annotated[
        str | tuple[str, ...],
        Meta(description="One or more targets of `publish --to`. Default: nothing is published."),
    ] = ()
    publish_secrets: Annotated[
        tuple[str, ...], Meta(description="Names of the secrets for the publish job.")
    ] = ()
    max_size: Annotated[
        dict[str, Size],
        Meta(description='`publish --max-size`, by target: `{ pypi = "500MiB" }`.'),
    ] = field(default_factory=dict)
    max_project_size: Annotated[
        dict[str, Size], Meta(description="`publish --max-project-size`, by target.")
    ] = field(default_factory=dict)
    check_url: Annotated[dict[str, str], Meta(description="`publish --check-url`, by target.")] = (
        field(default_factory=dict)
    )
    require_gpu_tests: Annotated[
        bool, Meta(description="Fail the pipeline unless every GPU variant passed its GPU test.")
    ] = False
    index_url: Annotated[
        str, Meta(description="Public URL of the package index, for the README's table.")
    ] = ""
    files: Annotated[
        dict[str, str],
        Meta(description="Custom paths for the `github`, `gitlab`, `jenkins` or `readme` file."),
    ] = field(default_factory=dict)


def to_string_tuple(setting: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return `setting` as a tuple of non-empty strings."""
    return tuple(filter(None, [setting] if isinstance(setting, str) else setting))
