"""Resolve all packages that a matrix requires, locally and in its images, for the lock file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from manybuild.build import timeout
from manybuild.build.isolated_build import retry_with_private_copies
from manybuild.build.prepare import VariantTask, get_shell_log_path, prepare_workspace
from manybuild.build.session import BuildSession
from manybuild.errors import ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.remote import container, source_bundle
from manybuild.toolchain import image
from manybuild.util import process
from manybuild.util.files import remove_tree
from manybuild.util.variant_log import VariantLog


def resolve_all_pins(
    recipes: Sequence[Recipe], session: BuildSession, on_resolved: Callable[[Recipe], None]
) -> None:
    """Resolve the packages of `recipes`, recording the pins in the session's environment manager.

    A backend reports some of its requirements only when it runs, so this installs the toolchains.
    """

    @retry_with_private_copies
    def resolve_recipe(recipe: Recipe) -> None:
        log = VariantLog(
            session.work_directory / f"{recipe.id}.lock.log", secret_names=recipe.build.secrets
        )
        try:
            for build in recipe.split_into_builds():
                workspace_context = prepare_workspace(build, session, VariantTask(log=log))
                with timeout.enforce_timeout(build, session), workspace_context as (workspace, _):
                    workspace.remove_directory()
        except process.CommandError as error:
            raise ManybuildError(f"{recipe.id}: {error}", f"See {log.path}") from None
        on_resolved(recipe)

    with process.open_thread_pool(session.compile_service.job_pool.max_variants) as pool:
        list(pool.map(resolve_recipe, [r for r in recipes if not image.needs_container(r)]))
    if container_recipes := list(filter(image.needs_container, recipes)):
        with source_bundle.create_source_bundle(session) as bundle_directory:
            for recipe in container_recipes:
                _resolve_in_image(recipe, session, bundle_directory)
                on_resolved(recipe)


def _resolve_in_image(recipe: Recipe, session: BuildSession, bundle_directory: Path) -> None:
    """Resolve `recipe` in its container, which requests each solution from this process."""
    try:
        for build in recipe.split_into_builds():
            with container.open_container_environment(
                build, session, bundle_directory, resume=False
            ):
                pass
    except ManybuildError as error:
        log_path = get_shell_log_path(recipe, session)
        details = [f"See {log_path}"] if log_path.exists() else []
        raise ManybuildError(f"{recipe.id}: {error}", *details) from None
    remove_tree(session.work_directory / recipe.id / "src")
