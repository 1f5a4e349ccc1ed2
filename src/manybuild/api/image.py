"""Generate a variant's Dockerfiles, or a compose file for the matrix."""

from pathlib import Path

from msgspec import Struct, field

from manybuild.api.events import Notice, NoticeHandler, ignore_event
from manybuild.api.plan import MatrixSelection, PlanOptions, plan_matrix
from manybuild.cache.directory import Cache
from manybuild.ci.repository_paths import find_repository_paths
from manybuild.errors import UsageError, format_suggestion
from manybuild.images import dockerfiles
from manybuild.images.build_context import BuildContext, get_context_relative_path
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.lockfile import read_lockfile
lazy from manybuild.images.compose import render_compose_file

IMAGE_FILE_KINDS = ("builder", "runtime", "compose")


class ImageOptions(Struct, frozen=True, kw_only=True):
    kind: str  # One of `IMAGE_FILE_KINDS`. All but "compose" require one selected variant.
    plan: PlanOptions = PlanOptions()
    output_directory: str | Path | None = None  # Default: PROJECT/dist.

    def __post_init__(self) -> None:
        if self.kind not in IMAGE_FILE_KINDS:
            suggestion = format_suggestion(self.kind, IMAGE_FILE_KINDS)
            raise UsageError(f"unknown image file kind {self.kind!r}", suggestion)
        if self.plan.local or self.plan.nightly:
            raise UsageError("image does not accept the options `local` and `nightly`")


class RenderedImageFile(Struct, frozen=True, kw_only=True):
    context_directory: Path = field(name="context")  # The base of the paths in `text`.
    text: str


def render_image_file(
    options: ImageOptions, *, on_event: NoticeHandler = ignore_event
) -> RenderedImageFile:
    """Return the Dockerfile or the compose file of `options.kind`, without building an image.

    `on_event` receives a warning for a missing lock file, and for each omitted compose service.
    """
    selection = plan_matrix(options.plan)
    variants, metadata = selection.selected_plan.variants, selection.metadata
    build_context = _create_build_context(options, selection)
    if options.kind != "compose":
        selection.require_single_variant("a Dockerfile is for one variant")
    if options.kind != "runtime":
        _check_lock(selection, on_event)
    if options.kind == "builder":
        text = dockerfiles.render_builder_dockerfile(variants[0], metadata, build_context)
    elif options.kind == "runtime":
        text = dockerfiles.render_runtime_dockerfile(variants[0], metadata, build_context)
    else:
        text, exclusion_reasons = render_compose_file(variants, metadata, build_context)
        for reason in exclusion_reasons:
            on_event(Notice(f"warning: {reason}"))
    return RenderedImageFile(context_directory=build_context.root_directory, text=text)


def _check_lock(selection: MatrixSelection, on_event: NoticeHandler) -> None:
    if not (lockfile := read_lockfile(selection.lock_file)):
        message = "warning: without manybuild.lock, a builder image installs the newest versions"
        on_event(Notice(message))
        return
    environments = EnvironmentManager(Cache.from_environment(), lockfile)
    for recipe in selection.recipes:
        for step in dockerfiles.list_toolchain_steps(recipe, selection.metadata).values():
            environments.check_locked(step.conda)
            if step.python:
                environments.check_locked(step.python)


def _create_build_context(options: ImageOptions, selection: MatrixSelection) -> BuildContext:
    """Return the Docker build context, which is the checkout: a build may read any file."""
    project, lock_file = selection.project, selection.lock_file
    repository_paths = find_repository_paths(
        project, str(options.plan.project), options.plan.config_file, (), (), None
    )
    root = repository_paths.root
    for path in repository_paths.list_external_paths():
        get_context_relative_path(root, Path(path))  # Raises UsageError.
    arguments = [repository_paths.project]
    if repository_paths.config:
        arguments += ["--config", repository_paths.config]
    for assignment in options.plan.overrides:
        arguments += ["--set", assignment]
    output_directory = Path(options.output_directory or project.default_output_directory)
    return BuildContext(
        root_directory=root,
        project_name=selection.metadata.name or project.name,
        arguments=arguments,
        lock_path=get_context_relative_path(root, lock_file) if lock_file.exists() else "",
        output_path=get_context_relative_path(root, output_directory),
    )
