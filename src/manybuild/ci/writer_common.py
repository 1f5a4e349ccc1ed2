"""Helpers shared by the GitHub, GitLab and Jenkins generators."""

import re
from collections.abc import Iterable, Iterator

from manybuild.ci.jobs import CiJob, RunnerConfig, Stage


def list_named_job_groups(
    kind: str, stage: Stage
) -> Iterator[tuple[str, RunnerConfig, list[CiJob]]]:
    for number, (runner_config, jobs) in enumerate(stage.items(), 1):
        yield (f"{kind}-{number}" if len(stage) > 1 else kind), runner_config, jobs


def convert_globs_to_regex(globs: Iterable[str]) -> str:
    """Return a Java- and RE2-compatible regex that matches `globs` as GitHub's filters do."""
    replacements = {"**": ".*", "*": r"[^\/]*", ".": r"\.", "/": r"\/"}
    alternatives = "|".join(
        re.sub(r"\*\*|[*./]", lambda match: replacements[match[0]], glob) for glob in globs
    )
    return f"^({alternatives})$"
