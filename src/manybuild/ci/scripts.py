"""The shell steps of a pipeline, which are the same on every CI system.

They run at the repository root. Jobs with the same runner configuration differ only in the
environment variables SHARD and TIME_LIMIT.
"""

import re
import shlex
from collections.abc import Iterable

from manybuild.ci import install_source
from manybuild.ci.jobs import Pipeline, RunnerConfig
from manybuild.publish import pypi_rules

SOURCE_ENV_VAR = install_source.VARIABLE
FORK_ENV_VAR = "CHANGE_FORK"  # Non-empty in a pull request from a fork. Jenkins sets it itself.
ARTIFACT_RETENTION_DAYS = 7
TAG_ARTIFACT_RETENTION_DAYS = 30  # GitHub's time limit for approving or rerunning a job.
PUBLISH_TIMEOUT_MINUTES = 60
CI_DIRECTORY = ".manybuild-ci"
OBJECTS_DIRECTORY = f"{CI_DIRECTORY}/objects"
OUTPUT_DIRECTORY = "dist"
TEST_RESULTS_DIRECTORY = f"{OUTPUT_DIRECTORY}/tested"
# Set for pull requests, which must not write to shared caches.
READ_ONLY_ENV_VAR = "MANYBUILD_READ_ONLY"
REPORT_PATH = f"{OUTPUT_DIRECTORY}/report.html"
# The publish job's environment, which defines its secrets and approvals.
PUBLISH_ENVIRONMENT = "release"
_EXPORT_OBJECT_CACHE = f'export MANYBUILD_OBJECT_CACHE="$PWD/{CI_DIRECTORY}"'


def quote_shell_argument(text: str) -> str:
    """Quote `text` for the shell, also escaping GitHub's `${{ }}` and GitLab's `$[[ ]]`.

    The CI systems substitute these expressions even within quotes.
    """
    return re.sub(r"\$(?=\{\{|\[\[)", "$''", shlex.quote(text))


def _format_options(name: str, values: Iterable[str]) -> str:
    return "".join(f" {name}={quote_shell_argument(value)}" for value in values)


class ScriptFormatter:
    def __init__(
        self, pipeline: Pipeline, runner_config: RunnerConfig, summary_env_var: str = ""
    ) -> None:
        """`summary_env_var` is the environment variable with the job summary's path."""
        self._pipeline, self._runner_config = pipeline, runner_config
        self._summary_env_var = summary_env_var
        repository_paths = pipeline.repository_paths
        self._project = quote_shell_argument(repository_paths.project)
        self._settings_options = _format_options(
            "--config", filter(None, [repository_paths.config])
        )
        self._settings_options += _format_options("--set", repository_paths.assignments)
        self._only_options = _format_options("--only", repository_paths.only_globs)
        self._shard_options = f'--shard "$SHARD/{pipeline.shard_count}" --output {OUTPUT_DIRECTORY}'

    def _format_script(self, *lines: str) -> str:
        exports = (
            f"export {name}={quote_shell_argument(value)}"
            for name, value in self._runner_config.env
        )
        return "\n".join(filter(None, ["set -e", *exports, *lines])) + "\n"

    def _format_tool_script(self, *lines: str) -> str:
        return self._format_script(f'export PATH="$PWD/{CI_DIRECTORY}/tool/bin:$PATH"', *lines)

    def _format_command(self, name: str) -> str:
        return f"manybuild {name} {self._project}{self._settings_options}{self._only_options}"

    def _format_summary_redirect(self) -> str:
        return f' --markdown >> "${self._summary_env_var}"' if self._summary_env_var else ""

    def format_install_script(self) -> str:
        runner_config = self._runner_config
        message = "set ci.install, or this variable, to where pip gets manybuild"
        source = f'"${{{SOURCE_ENV_VAR}:?{message}}}"'
        return self._format_script(
            f"sh -ec {quote_shell_argument(runner_config.before)}" if runner_config.before else "",
            f"mkdir -p {OBJECTS_DIRECTORY}",
            # Otherwise the directory would be hashed as source files.
            f"echo '*' > {CI_DIRECTORY}/.gitignore",
            f"{quote_shell_argument(runner_config.python or 'python3')} -m venv "
            f"{CI_DIRECTORY}/tool",
            f"{CI_DIRECTORY}/tool/bin/pip install --quiet --disable-pip-version-check -- "
            + (quote_shell_argument(runner_config.install) if runner_config.install else source),
        )

    def format_check_script(self, system: str, base_env_var: str = "BASE") -> str:
        """Return the check script. At run time, `base_env_var` contains the base commit."""
        # A change that fixes a broken configuration has no base to compare with, and must pass.
        diff_lines = [
            f'if [ -n "${base_env_var}" ]; then',
            f"  {self._format_command('diff')} --base "
            f'"${base_env_var}"{self._format_summary_redirect()} || echo "Not compared."',
            "fi",
        ]
        return self._format_tool_script(
            *(diff_lines if self._pipeline.repository_paths.is_local_directory else ()),
            f"{self._format_command(f'ci {system}')} --check",
        )

    def format_build_script(self, *, keep_objects: bool) -> str:
        return self._format_tool_script(
            _EXPORT_OBJECT_CACHE if keep_objects else "",
            f'timeout --verbose "$TIME_LIMIT" {self._format_command("build")} '
            f"{self._shard_options}",
        )

    def format_prune_script(self) -> str:
        size = self._pipeline.cache_size
        # With an empty main cache, the size limit applies only to the objects.
        command = f"MANYBUILD_CACHE={CI_DIRECTORY}/empty manybuild cache --prune {size}"
        return self._format_tool_script(_EXPORT_OBJECT_CACHE, command)

    def format_test_script(self) -> str:
        runner_options = _format_options("--gpu-runner", self._runner_config.runner)
        return self._format_tool_script(
            f"{self._format_command('test')} {self._shard_options}{runner_options} --results "
            f"{TEST_RESULTS_DIRECTORY}"
        )

    def _format_merge_command(self) -> str:
        command = (
            f"if [ -d {TEST_RESULTS_DIRECTORY} ]; then cp -R {TEST_RESULTS_DIRECTORY}/. "
            f"{OUTPUT_DIRECTORY}; rm -r {TEST_RESULTS_DIRECTORY}; fi"
        )
        return command if self._pipeline.gpu_test_stage else ""

    def _format_publish_command(self) -> str:
        return (
            f"manybuild publish {OUTPUT_DIRECTORY} --project "
            f"{self._project}{self._settings_options}"
        )

    def _format_upload_command(self, address: str) -> str:
        target = self._pipeline.targets[address]
        options = "".join(_format_options(name, [value]) for name, value in target.options.items())
        return (
            self._format_publish_command()
            + _format_options("--to", [address])
            + _format_options("--only", target.only)
            + options
        )

    def format_gather_script(self) -> str:
        check = f"{self._format_publish_command()}{self._only_options} --check"
        if self._pipeline.require_gpu_tests:  # A pull request from a fork skips the GPU jobs.
            check = (
                f'if [ -z "${FORK_ENV_VAR}" ]; then set -- --require-gpu-tests; fi\n{check} "$@"'
            )
        return self._format_tool_script(
            self._format_merge_command(),
            f"manybuild report {OUTPUT_DIRECTORY} --html "
            f"{REPORT_PATH}{self._format_summary_redirect()}",
            check,
            *(
                f"{self._format_upload_command(address)} --check --before-tag"
                for address in self._pipeline.targets
            ),
            f"manybuild index {OUTPUT_DIRECTORY}",
        )

    def format_publish_script(self) -> str:
        # Only an upload verifies the PyPI credentials, so upload to PyPI first.
        addresses = sorted(self._pipeline.targets, key=lambda to: to not in pypi_rules.UPLOAD_URLS)
        flag = " --require-gpu-tests" if self._pipeline.require_gpu_tests else ""
        commands = [self._format_upload_command(address) + flag for address in addresses]
        # Publish to no target if any target would reject the release.
        dry_runs = [f"{command} --dry-run" for command in commands[1:]]
        return self._format_tool_script(self._format_merge_command(), *dry_runs, *commands)
