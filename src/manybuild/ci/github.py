"""Generate a GitHub Actions workflow."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from manybuild import DEFAULT_PYTHON_VERSION
from manybuild.ci.jobs import CiJob, CiLimits, Pipeline, RunnerConfig, Stage
from manybuild.ci.scripts import (
    ARTIFACT_RETENTION_DAYS,
    FORK_ENV_VAR,
    OBJECTS_DIRECTORY,
    OUTPUT_DIRECTORY,
    PUBLISH_ENVIRONMENT,
    PUBLISH_TIMEOUT_MINUTES,
    READ_ONLY_ENV_VAR,
    REPORT_PATH,
    SOURCE_ENV_VAR,
    TAG_ARTIFACT_RETENTION_DAYS,
    TEST_RESULTS_DIRECTORY,
    ScriptFormatter,
)
from manybuild.ci.writer_common import list_named_job_groups
from manybuild.errors import UsageError
from manybuild.util.yaml_writer import format_yaml

FILE = ".github/workflows/manybuild.yml"
COMMENT = "#"
LIMITS = CiLimits(system="GitHub", max_jobs=256, default_timeout_minutes=360)

_MAX_WORKFLOW_BYTES = 500_000
_HOSTED_RUNNERS = {"x86_64": "ubuntu-24.04", "aarch64": "ubuntu-24.04-arm"}
_MAX_HOSTED_MINUTES, _MAX_SELF_HOSTED_MINUTES = 6 * 60, 5 * 24 * 60
_DEFAULT_TIMEOUT_MINUTES = 60
_ACTION_VERSIONS = {
    "checkout": "v7",
    "setup-python": "v7",
    "cache": "v6",
    "upload-artifact": "v7",
    "download-artifact": "v8",
}
_USES_LINE = re.compile(r"^( +(?:- )?uses: actions/([\w/-]+)@)(.+)$", re.MULTILINE)
_IS_PULL_REQUEST = "github.event_name == 'pull_request'"
_IS_NOT_PULL_REQUEST = "github.event_name != 'pull_request'"
_UNLESS_CANCELLED = "${{ !cancelled() }}"
_HEAD_REPOSITORY = "github.event.pull_request.head.repo.full_name"
# All refs share one quota, and only a branch's entries can be restored on other refs. A tag saves
# only after a failure, so that a rerun of its job resumes from the cache.
_SAVES_CACHE = (
    f"${{{{ !cancelled() && {_IS_NOT_PULL_REQUEST} "
    "&& (github.ref_type == 'branch' || job.status == 'failure') }}"
)

_Yaml = dict[str, Any]


def read_install_source(workflow: str) -> str | None:
    """Return the MANYBUILD_SOURCE value in the generated YAML `workflow`, or None if absent."""
    with suppress(msgspec.DecodeError, LookupError, TypeError, AttributeError):
        for job in msgspec.yaml.decode(workflow)["jobs"].values():
            for step in job["steps"]:
                if (
                    source := step.get("env", {}).get(SOURCE_ENV_VAR)
                ) and "${{ vars." not in source:
                    return str(source)
    return None


def render_pipeline(pipeline: Pipeline, current_text: str) -> str:
    build_jobs = {
        name: _create_build_job(pipeline, runner_config, jobs)
        for name, runner_config, jobs in list_named_job_groups("build", pipeline.build_stage)
    }
    test_jobs = {
        name: _create_test_job(
            pipeline,
            runner_config,
            jobs,
            _list_required_build_jobs(pipeline.build_stage, jobs),
            name,
        )
        for name, runner_config, jobs in list_named_job_groups("test", pipeline.gpu_test_stage)
    }
    jobs = {"check": _create_check_job(pipeline), **build_jobs, **test_jobs}
    jobs["gather"] = _create_gather_job(pipeline, list(jobs))
    if pipeline.targets:
        jobs["publish"] = _create_publish_job(pipeline, list(jobs))
    push_filters = {"branches": list(pipeline.branches), "tags": list(pipeline.tags)}
    push_filters = {kind: patterns for kind, patterns in push_filters.items() if patterns}
    text = format_yaml(
        {
            "name": "manybuild",
            "on": ({"push": push_filters} if push_filters else {})
            | {"pull_request": {}, "workflow_dispatch": {}},
            "permissions": {"contents": "read"},
            "concurrency": {
                "group": "${{ github.workflow_ref }}",
                "cancel-in-progress": _format_expression(_IS_PULL_REQUEST),
            },
            "jobs": jobs,
        }
    )
    if not pipeline.install_source and not all(
        runner.install for runner in pipeline.list_runner_configs()
    ):
        raise UsageError(
            "ci.install is not set, and the workflow requires a source to install manybuild from",
            "Set ci.install to a git URL, or to a wheel in the repository.",
            f"Or run this command with {SOURCE_ENV_VAR} set. A URL with a token is then read from "
            "the GitHub secret of that name.",
        )
    if len(text) > _MAX_WORKFLOW_BYTES:
        raise UsageError(
            f"the workflow would have {len(text):,} bytes, and GitHub's limit is 500 KB",
            "Reduce the number of distinct [ci] settings that rules assign to variants.",
        )
    # Preserve action versions that the user or Dependabot pinned or upgraded.
    pins: dict[str, str] = {
        action: version for _, action, version in _USES_LINE.findall(current_text)
    }
    return _USES_LINE.sub(lambda match: match[1] + (pins.get(match[2]) or match[3]), text)


def _format_expression(expression: str) -> str:
    return f"${{{{ {expression} }}}}"


def _create_action_step(action: str, inputs: _Yaml, condition: str = "") -> _Yaml:
    version = _ACTION_VERSIONS[action.partition("/")[0]]
    return ({"if": condition} if condition else {}) | {
        "uses": f"actions/{action}@{version}",
        "with": inputs,
    }


def _create_script_step(
    name: str, script: str, env: _Yaml | None = None, condition: str = ""
) -> _Yaml:
    step = {"name": name, "if": condition, "env": env, "run": script}
    return {key: value for key, value in step.items() if value}


def _create_upload_step(name: str, path: str) -> _Yaml:
    days = f"github.ref_type == 'tag' && {TAG_ARTIFACT_RETENTION_DAYS} || {ARTIFACT_RETENTION_DAYS}"
    inputs = {"name": name, "path": path, "overwrite": True, "compression-level": 0}
    return _create_action_step(
        "upload-artifact", inputs | {"retention-days": _format_expression(days)}, _UNLESS_CANCELLED
    )


def _create_download_steps(pipeline: Pipeline) -> list[_Yaml]:
    directories = {"built": OUTPUT_DIRECTORY} | (
        {"tested": TEST_RESULTS_DIRECTORY} if pipeline.gpu_test_stage else {}
    )
    return [
        _create_action_step(
            "download-artifact", {"pattern": f"{kind}-*", "path": path, "merge-multiple": True}
        )
        for kind, path in directories.items()
    ]


def _create_job(
    pipeline: Pipeline, runner_config: RunnerConfig, job_fields: _Yaml, *steps: _Yaml
) -> _Yaml:
    # Fetch the full history, since versions are computed from tags.
    checkout_inputs = {"fetch-depth": 0, "submodules": "recursive", "persist-credentials": False}
    arch = runner_config.arch if pipeline.repository_paths.arm_can_build else "x86_64"
    source_env = None if runner_config.install else {SOURCE_ENV_VAR: pipeline.install_source}
    return job_fields | {
        "runs-on": list(runner_config.runner) or _HOSTED_RUNNERS[arch],
        "timeout-minutes": job_fields.get("timeout-minutes", _DEFAULT_TIMEOUT_MINUTES),
        "steps": [
            _create_action_step(
                "checkout",
                checkout_inputs | ({"lfs": True} if pipeline.repository_paths.uses_lfs else {}),
            ),
            *(
                []
                if runner_config.python
                else [
                    _create_action_step("setup-python", {"python-version": DEFAULT_PYTHON_VERSION})
                ]
            ),
            _create_script_step(
                "Install manybuild",
                ScriptFormatter(pipeline, runner_config).format_install_script(),
                source_env,
            ),
            *steps,
        ],
    }


def _create_matrix_fields(
    runner_config: RunnerConfig, jobs: list[CiJob], rows: list[_Yaml], needs: list[str]
) -> _Yaml:
    # Other labels may belong to GitHub's larger runners, which cannot be detected here.
    is_hosted = all(
        re.fullmatch(r"ubuntu-(latest|[\d.]+(-arm)?)", name) for name in runner_config.runner
    )
    max_minutes = _MAX_HOSTED_MINUTES if is_hosted else _MAX_SELF_HOSTED_MINUTES
    if overlong_job := next((job for job in jobs if job.timeout_minutes > max_minutes), None):
        raise UsageError(
            f"{overlong_job.variant_ids[0]} has a timeout of {overlong_job.timeout_minutes} "
            "minutes, and GitHub cancels a job on "
            f"{'hosted runners' if is_hosted else 'any runner'} after {max_minutes}",
            "Lower ci.timeout or ci.gpu-timeout. A job that times out resumes from its cache when "
            "it is rerun.",
        )
    include = [
        {"name": job.name, "shard": job.shard, "minutes": job.timeout_minutes} | row
        for job, row in zip(jobs, rows, strict=True)
    ]
    return {
        "name": _format_expression("matrix.name"),
        "needs": needs,
        "strategy": {"fail-fast": False, "matrix": {"include": include}},
        "timeout-minutes": _format_expression("matrix.minutes"),
    }


def _get_shard_env(runner_config: RunnerConfig) -> _Yaml:
    secrets = {
        name: _format_expression(f"{_IS_NOT_PULL_REQUEST} && secrets.{name} || ''")
        for name in runner_config.secrets
    }
    return {"SHARD": _format_expression("matrix.shard"), **secrets}


def _create_check_job(pipeline: Pipeline) -> _Yaml:
    script = ScriptFormatter(
        pipeline, pipeline.main_runner, "GITHUB_STEP_SUMMARY"
    ).format_check_script("github")
    base_env = {"BASE": _format_expression("github.event.pull_request.base.sha")}
    return _create_job(
        pipeline,
        pipeline.main_runner,
        {},
        _create_script_step("Check the matrix and this file", script, base_env),
    )


def _create_build_job(pipeline: Pipeline, runner_config: RunnerConfig, jobs: list[CiJob]) -> _Yaml:
    scripts = ScriptFormatter(pipeline, runner_config)
    rows = [
        {"seconds": job.command_timeout_seconds, "cache": pipeline.get_cache_key(job)}
        for job in jobs
    ]
    # Cache entries are immutable, so each run saves a new one and restores the newest.
    prefix = _format_expression("matrix.cache") + "@"
    key = (
        f"{prefix}{_format_expression('github.run_id')}-{_format_expression('github.run_attempt')}"
    )
    variables = {
        "TIME_LIMIT": _format_expression("matrix.seconds"),
        READ_ONLY_ENV_VAR: _format_expression(_IS_PULL_REQUEST),
    }
    return _create_job(
        pipeline,
        runner_config,
        _create_matrix_fields(runner_config, jobs, rows, ["check"]),
        _create_action_step(
            "cache/restore", {"path": OBJECTS_DIRECTORY, "key": key, "restore-keys": prefix}
        ),
        _create_script_step(
            "Build",
            scripts.format_build_script(keep_objects=True),
            variables | _get_shard_env(runner_config),
        ),
        _create_script_step(
            "Trim the cache", scripts.format_prune_script(), condition=_UNLESS_CANCELLED
        ),
        _create_action_step("cache/save", {"path": OBJECTS_DIRECTORY, "key": key}, _SAVES_CACHE),
        _create_upload_step(f"built-{_format_expression('matrix.shard')}", OUTPUT_DIRECTORY),
    )


def _list_required_build_jobs(builds: Stage, test_jobs: list[CiJob]) -> list[str]:
    required_shards = {job.shard for job in test_jobs}
    return [
        name
        for name, _, jobs in list_named_job_groups("build", builds)
        if required_shards & {j.shard for j in jobs}
    ]


def _create_test_job(
    pipeline: Pipeline, runner_config: RunnerConfig, jobs: list[CiJob], needs: list[str], name: str
) -> _Yaml:
    # GPU runners are usually self-hosted, and must not run untrusted code from forks.
    same_repository_condition = f"{_HEAD_REPOSITORY} == github.repository"
    shard = _format_expression("matrix.shard")
    return _create_job(
        pipeline,
        runner_config,
        {"if": f"{_IS_NOT_PULL_REQUEST} || {same_repository_condition}"}
        | _create_matrix_fields(runner_config, jobs, [{}] * len(jobs), needs),
        _create_action_step(
            "download-artifact", {"name": f"built-{shard}", "path": OUTPUT_DIRECTORY}
        ),
        _create_script_step(
            "Test on the GPU",
            ScriptFormatter(pipeline, runner_config).format_test_script(),
            _get_shard_env(runner_config),
        ),
        _create_upload_step(f"tested-{shard}-{name}", TEST_RESULTS_DIRECTORY),
    )


def _create_gather_job(pipeline: Pipeline, needs: list[str]) -> _Yaml:
    fork = _format_expression(
        f"{_HEAD_REPOSITORY} != github.repository && {_HEAD_REPOSITORY} || ''"
    )
    script = ScriptFormatter(
        pipeline, pipeline.main_runner, "GITHUB_STEP_SUMMARY"
    ).format_gather_script()
    return _create_job(
        pipeline,
        pipeline.main_runner,
        {
            "needs": needs,
            "if": _format_expression("!cancelled() && needs.check.result == 'success'"),
        },
        *_create_download_steps(pipeline),
        _create_script_step(
            "Report, and check that the release is complete",
            script,
            {FORK_ENV_VAR: fork} if pipeline.require_gpu_tests else None,
        ),
        _create_upload_step("report", f"{REPORT_PATH}\n{OUTPUT_DIRECTORY}/logs\n"),
    )


def _create_publish_job(pipeline: Pipeline, needs: list[str]) -> _Yaml:
    secrets = {name: _format_expression(f"secrets.{name}") for name in pipeline.publish_secrets}
    job_fields: _Yaml = {
        "needs": needs,
        "if": "github.event_name == 'push' && github.ref_type == 'tag'",
        "environment": PUBLISH_ENVIRONMENT,
        "timeout-minutes": PUBLISH_TIMEOUT_MINUTES,
    }
    if pipeline.trusted_publishing_targets:
        job_fields["permissions"] = {"contents": "read", "id-token": "write"}
    return _create_job(
        pipeline,
        pipeline.main_runner,
        job_fields,
        *_create_download_steps(pipeline),
        _create_script_step(
            "Publish",
            ScriptFormatter(pipeline, pipeline.main_runner).format_publish_script(),
            secrets,
        ),
    )
