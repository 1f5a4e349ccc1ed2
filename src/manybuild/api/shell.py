"""Open a variant's build environment, to run commands in it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec import Struct

from manybuild.api.events import NoticeHandler, ignore_event
from manybuild.api.plan import PlanOptions, plan_matrix
from manybuild.api.session import create_locked_environments, create_notifier
from manybuild.backends.base import create_backend
from manybuild.build.open_session import open_session
from manybuild.build.options import BuildOptions
from manybuild.build.prepare import get_shell_log_path, open_shell_workspace
from manybuild.build.session import BuildSession
from manybuild.errors import ManybuildError
from manybuild.plan.recipe import Recipe
from manybuild.remote.container import BuilderContainer, open_container_environment
from manybuild.remote.source_bundle import create_source_bundle
from manybuild.toolchain import image
from manybuild.util.variant_log import VariantLog


class ShellCommand(Struct, frozen=True, kw_only=True):
    """The `subprocess.run` arguments that run a command in a build environment."""

    args: list[str]
    cwd: Path
    env: dict[str, str]


class BuildEnvironment(Struct, frozen=True, kw_only=True):
    """A variant's build environment, which is valid until `open_shell` exits."""

    variant_id: str
    directory: Path  # The project's directory in the variant's copy of the sources.
    is_resumed: bool  # Whether `directory` is reused from the last build or shell.
    env: dict[str, str]  # Includes the values of build.secrets.
    _redact: Callable[[str], str]
    _container: BuilderContainer | None

    def __repr__(self) -> str:
        return f"BuildEnvironment(variant_id={self.variant_id!r}, directory={self.directory!r})"

    def get_redacted_env(self) -> dict[str, str]:
        return {name: self._redact(value) for name, value in self.env.items()}

    def create_command(
        self,
        args: Sequence[str],
        extra_env: Mapping[str, str] | None = None,
        *,
        use_tty: bool = False,
    ) -> ShellCommand:
        """Return the command that runs `args` in `directory`, with `env` and `extra_env`.

        For a variant in a container, `use_tty` allocates a terminal.
        """
        extra_env = dict(extra_env or {})
        if not self._container:
            return ShellCommand(args=list(args), cwd=self.directory, env=self.env | extra_env)
        exec_args = self._container.get_exec_command(args, extra_env, use_tty)
        return ShellCommand(args=exec_args, cwd=Path("/"), env=dict(os.environ))


@contextmanager
def open_shell(
    plan_options: PlanOptions | None = None,
    *,
    fresh: bool = False,
    on_event: NoticeHandler = ignore_event,
) -> Iterator[BuildEnvironment]:
    """Yield the build environment of the one variant that `plan_options` selects.

    The directory of the last failed build or shell is reused, unless `fresh` is true.
    """
    selection = plan_matrix(plan_options, on_event=on_event)
    selection.require_single_variant("shell enters one variant")
    recipe = selection.recipes[0].split_into_builds()[0]
    with open_session(
        selection.project,
        selection.metadata,
        [recipe],
        create_locked_environments(selection),
        BuildOptions(),
        on_notice=create_notifier(on_event),
    ) as session:
        resume = not fresh and (session.work_directory / recipe.id / "src").exists()
        log = VariantLog(get_shell_log_path(recipe, session), secret_names=recipe.build.secrets)
        caller_error = None
        try:
            with ExitStack() as stack:
                environment = _enter_environment(stack, recipe, session, log, resume=resume)
                try:
                    yield environment
                except ManybuildError as error:
                    caller_error = error
                    raise
        except ManybuildError as error:
            if error is caller_error:
                raise
            raise ManybuildError(
                error.message, *error.details, f"See {log.path}", findings=error.findings
            ) from None


def _enter_environment(
    stack: ExitStack, recipe: Recipe, session: BuildSession, log: VariantLog, *, resume: bool
) -> BuildEnvironment:
    """Set up the environment of `recipe`, which stays open until `stack` is closed."""
    container = None
    if image.needs_container(recipe):
        bundle_directory = stack.enter_context(create_source_bundle(session))
        container, ready_message = stack.enter_context(
            open_container_environment(recipe, session, bundle_directory, resume=resume)
        )
        directory, env = Path(ready_message.directory), ready_message.env
    else:
        workspace = stack.enter_context(open_shell_workspace(recipe, session, log, resume=resume))
        directory = workspace.project_directory
        env = create_backend(workspace, session.project).get_build_env()
    return BuildEnvironment(
        variant_id=recipe.id,
        directory=directory,
        is_resumed=resume,
        env=env,
        _redact=log.redact,
        _container=container,
    )
