"""Generate a GitLab CI pipeline.

Each job is written explicitly, because `parallel:matrix` has no per-job timeout. Stages define the
order, because `needs` accepts at most 50 jobs.
"""

from typing import Any

from manybuild.ci.jobs import CiLimits, Pipeline, RunnerConfig
from manybuild.ci.scripts import (
    OBJECTS_DIRECTORY,
    OUTPUT_DIRECTORY,
    PUBLISH_ENVIRONMENT,
    PUBLISH_TIMEOUT_MINUTES,
    READ_ONLY_ENV_VAR,
    REPORT_PATH,
    TAG_ARTIFACT_RETENTION_DAYS,
    TEST_RESULTS_DIRECTORY,
    ScriptFormatter,
)
from manybuild.ci.writer_common import convert_globs_to_regex, list_named_job_groups
from manybuild.publish import trusted_publishing
from manybuild.util.yaml_writer import format_yaml

FILE = ".gitlab-ci.yml"
COMMENT = "#"
# GitLab.com's free tier runs 500 jobs, and its runners have a three-hour timeout.
LIMITS = CiLimits(system="GitLab", max_jobs=497, default_timeout_minutes=180)

_CACHE_POLICY = "MANYBUILD_CACHE_POLICY"

_Yaml = dict[str, Any]


def render_pipeline(pipeline: Pipeline, current_text: str) -> str:
    main_scripts = ScriptFormatter(pipeline, pipeline.main_runner)
    tag_rule = {"if": f"$CI_COMMIT_TAG =~ /{convert_globs_to_regex(pipeline.tags)}/"}
    branch_rule = {"if": f"$CI_COMMIT_BRANCH =~ /{convert_globs_to_regex(pipeline.branches)}/"}
    rules = [
        {
            "if": '$CI_PIPELINE_SOURCE == "merge_request_event"',
            "variables": {READ_ONLY_ENV_VAR: "true", _CACHE_POLICY: "pull"},
        },
        *([branch_rule] if pipeline.branches else []),
        *([tag_rule] if pipeline.tags else []),
        {"if": '$CI_PIPELINE_SOURCE == "web" || $CI_PIPELINE_SOURCE == "schedule"'},
    ]
    script = main_scripts.format_check_script("gitlab", "CI_MERGE_REQUEST_DIFF_BASE_SHA")
    check_job = _create_job(pipeline, pipeline.main_runner, "check", script)
    jobs = {"check": check_job, **_create_build_jobs(pipeline), **_create_test_jobs(pipeline)}
    # The release may exceed the artifact size limit, so the publish job gathers it again.
    jobs["gather"] = _create_job(
        pipeline, pipeline.main_runner, "gather", main_scripts.format_gather_script()
    ) | {
        "when": "always",
        "artifacts": _create_artifacts_section(REPORT_PATH, f"{OUTPUT_DIRECTORY}/logs"),
    }
    if pipeline.targets:
        jobs["publish"] = _create_job(
            pipeline, pipeline.main_runner, "publish", main_scripts.format_publish_script()
        ) | {
            "rules": [{"if": f'{tag_rule["if"]} && $CI_PIPELINE_SOURCE == "push"'}],
            "environment": PUBLISH_ENVIRONMENT,
            "resource_group": PUBLISH_ENVIRONMENT,
            "interruptible": False,
        }
        if pipeline.trusted_publishing_targets:
            jobs["publish"]["id_tokens"] = _create_id_tokens(pipeline.trusted_publishing_targets)
            # Identity tokens expire with the job's timeout, or after five minutes without one.
            jobs["publish"]["timeout"] = f"{PUBLISH_TIMEOUT_MINUTES} minutes"
    stages = list(dict.fromkeys(job["stage"] for job in jobs.values() if "stage" in job))
    variables = {_CACHE_POLICY: "pull-push"}
    return format_yaml(
        {"workflow": {"rules": rules}, "variables": variables, "stages": stages, **jobs}
    )


def _create_id_tokens(audiences: list[str]) -> _Yaml:
    """Return `id_tokens` for `audiences`, one for each renewal: PyPI accepts each token once."""
    token_count = PUBLISH_TIMEOUT_MINUTES * 60 // trusted_publishing.RENEWAL_INTERVAL_SECONDS
    counts = dict.fromkeys(audiences, token_count) | {trusted_publishing.SIGSTORE_AUDIENCE: 1}
    return {
        trusted_publishing.get_gitlab_variable(audience, number): {"aud": audience}
        for audience, count in counts.items()
        for number in range(1, count + 1)
    }


def _create_artifacts_section(*paths: str) -> _Yaml:
    # `expire_in` expands no variable, so all pipelines use the retention period of tag pipelines.
    return {
        "paths": list(paths),
        "when": "always",
        "expire_in": f"{TAG_ARTIFACT_RETENTION_DAYS} days",
    }


def _create_job(pipeline: Pipeline, runner_config: RunnerConfig, stage: str, script: str) -> _Yaml:
    return {
        "stage": stage,
        "image": runner_config.image,
        **({"tags": list(runner_config.runner)} if runner_config.runner else {}),
        "interruptible": True,
        # Fetch the full history, since versions are computed from tags.
        "variables": {"GIT_DEPTH": "0", "GIT_SUBMODULE_STRATEGY": "recursive"},
        "script": [ScriptFormatter(pipeline, runner_config).format_install_script(), script],
    }


def _create_build_jobs(pipeline: Pipeline) -> _Yaml:
    job_definitions: _Yaml = {}
    for name, runner_config, jobs in list_named_job_groups(".build", pipeline.build_stage):
        scripts = ScriptFormatter(pipeline, runner_config)
        job_definitions[name] = _create_job(
            pipeline, runner_config, "build", scripts.format_build_script(keep_objects=True)
        ) | {
            "after_script": [scripts.format_prune_script()],
            "artifacts": _create_artifacts_section(OUTPUT_DIRECTORY),
        }
        for job in jobs:
            job_definitions[job.name] = {
                "extends": name,
                "timeout": f"{job.timeout_minutes} minutes",
                "variables": {
                    "SHARD": str(job.shard),
                    "TIME_LIMIT": str(job.command_timeout_seconds),
                },
                "cache": {
                    "key": pipeline.get_cache_key(job),
                    "paths": [OBJECTS_DIRECTORY],
                    "when": "always",
                    "policy": f"${_CACHE_POLICY}",
                },
            }
    return job_definitions


def _create_test_jobs(pipeline: Pipeline) -> _Yaml:
    build_job_names = {
        job.shard: job.name for jobs in pipeline.build_stage.values() for job in jobs
    }
    job_definitions: _Yaml = {}
    for name, runner_config, jobs in list_named_job_groups(".test", pipeline.gpu_test_stage):
        job_definitions[name] = _create_job(
            pipeline,
            runner_config,
            "test",
            ScriptFormatter(pipeline, runner_config).format_test_script(),
        ) | {"artifacts": _create_artifacts_section(TEST_RESULTS_DIRECTORY)}
        for job in jobs:
            job_definitions[job.name] = {
                "extends": name,
                "needs": [build_job_names[job.shard]],
                "timeout": f"{job.timeout_minutes} minutes",
                "variables": {"SHARD": str(job.shard)},
            }
    return job_definitions
