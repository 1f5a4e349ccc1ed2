"""Generate a scripted Jenkinsfile.

Jenkins limits a compiled method to 64 kB and a list literal to 250 items. The jobs are therefore
lines of one string, and only the runner configurations are code.
"""

import re
from collections.abc import Iterable
from string import Template

from manybuild.ci.jobs import CiLimits, Pipeline, RunnerConfig, Stage
from manybuild.ci.scripts import (
    OUTPUT_DIRECTORY,
    READ_ONLY_ENV_VAR,
    REPORT_PATH,
    TEST_RESULTS_DIRECTORY,
    ScriptFormatter,
)
from manybuild.ci.writer_common import convert_globs_to_regex
from manybuild.errors import UsageError

FILE = "Jenkinsfile"
COMMENT = "//"
LIMITS = CiLimits(system="Jenkins", max_jobs=256, default_timeout_minutes=360)

_MAX_STRING_BYTES = 65_535  # The limit for a constant in a Java class.
_MAX_RUNNER_CONFIGS = 100

_JENKINSFILE_TEMPLATE = Template("""\
$machines
def onAgent(Map machine, int minutes, Closure body) {
  node(machine.label) {
    timeout(time: minutes, unit: 'MINUTES') {
      deleteDir()
      checkout scm
      if (env.CHANGE_ID) {
        sh $pin_merge
      }
      sh 'git submodule update --init --recursive'
      sh machine.install
      body()
    }
  }
}

// Each name is a secret text's id and its environment variable. Pull requests get none.
def withSecrets(List names, Closure body) {
  def bindings = []
  for (name in (env.CHANGE_ID ? [] : names)) {
    bindings.add(string(credentialsId: name, variable: name))
  }
  withCredentials(bindings, body)
}

// Columns: name | machine | shard | job timeout in minutes | build timeout in seconds
def runJobs(String table, Closure body) {
  def machines = [$list]
  def branches = [:]
  for (line in table.trim().readLines()) {
    def cells = line.split(' [|] ')
    def name = cells[0]
    def machine = machines[Integer.parseInt(cells[1]) - 1]
    def shard = cells[2]
    def minutes = Integer.parseInt(cells[3])
    def variables = ['SHARD=' + shard, 'TIME_LIMIT=' + cells[4]]
    if (env.CHANGE_ID) {
      variables.add('$read_only=true')
    }
    def key = name.split(' ')[0] + '-' + shard
    branches[name] = {
      onAgent(machine, minutes) { withEnv(variables) { body(machine, shard, key) } }
    }
  }
  parallel branches
}

def stashFiles(List stashKeys, String key, String files) {
  stash name: key, includes: files, allowEmpty: true
  stashKeys.add(key)
}

def withAllStashes(List stashKeys, Closure body) {
  onAgent(machine1(), 60) {
    for (key in stashKeys) {
      unstash key
    }
    body()
  }
}

def stashKeys = []

stage('check') {
  onAgent(machine1(), 60) {
    if (env.CHANGE_TARGET) {
      sh $fetch
    }
    withEnv(['BASE=' + (env.CHANGE_TARGET ? 'origin/' + env.CHANGE_TARGET : '')]) {
      sh $check
    }
  }
}

try {
  stage('build') {
    runJobs($builds) { machine, shard, key ->
      try {
        withSecrets(machine.secrets) { sh machine.build }
      } finally {
        stashFiles(stashKeys, key, '$output/**')
      }
    }
  }
$tests} finally {
  stage('gather') {
    withAllStashes(stashKeys) {
      try {
        sh $gather
      } finally {
        archiveArtifacts artifacts: '$report, $output/logs/**', allowEmptyArchive: true
      }
    }
  }
}
$publish""")

_TEST_STAGE_TEMPLATE = Template("""\
  // GPU agents are self-hosted, and must not run untrusted code from forks.
  if (!env.CHANGE_FORK) {
    stage('test') {
      runJobs($table) { machine, shard, key ->
        unstash 'build-' + shard
        try {
          withSecrets(machine.secrets) { sh machine.test }
        } finally {
          stashFiles(stashKeys, key, '$tested/**')
        }
      }
    }
  }
""")

_PUBLISH_STAGE_TEMPLATE = Template("""
if (env.TAG_NAME && env.TAG_NAME.matches($tags)) {
  stage('publish') {
    withAllStashes(stashKeys) {
      withSecrets($secrets) {
        sh $script
      }
    }
  }
}
""")

# Jenkins may not have fetched the target branch. Without it, the check only skips the comparison.
_FETCH_TARGET_COMMAND = (
    'git rev-parse --quiet --verify "origin/$CHANGE_TARGET" || '
    'git fetch origin "refs/heads/$CHANGE_TARGET:refs/remotes/origin/$CHANGE_TARGET" || true'
)

# For a pull request each agent merges the same two commits, with its own clock. Versions and
# artifacts depend on the merge's hash and time, so the merge is recreated from its parents alone.
_PIN_MERGE = """\
set -e
if git rev-parse --quiet --verify HEAD^2; then
  date="@$(git log -1 --no-show-signature --format=%ct HEAD^1 HEAD^2) +0000"
  export GIT_AUTHOR_DATE="$date" GIT_AUTHOR_NAME=Jenkins GIT_AUTHOR_EMAIL=jenkins@localhost
  export GIT_COMMITTER_DATE="$date" GIT_COMMITTER_NAME=Jenkins GIT_COMMITTER_EMAIL=jenkins@localhost
  merge=$(git commit-tree --no-gpg-sign -m Merge -p HEAD^1 -p HEAD^2 'HEAD^{tree}')
  git reset --soft "$merge"
fi
"""


def render_pipeline(pipeline: Pipeline, current_text: str) -> str:
    machines = pipeline.list_runner_configs()
    main_scripts = ScriptFormatter(pipeline, pipeline.main_runner)
    if len(machines) > _MAX_RUNNER_CONFIGS:
        raise UsageError(
            f"the variants require {len(machines)} runner configurations, "
            f"and the limit for a Jenkinsfile is {_MAX_RUNNER_CONFIGS}",
            "Reduce the number of distinct [ci] settings that rules assign to variants.",
        )
    test_stage = _TEST_STAGE_TEMPLATE.substitute(
        table=_format_job_table(pipeline.gpu_test_stage, machines), tested=TEST_RESULTS_DIRECTORY
    )
    publish_stage = _PUBLISH_STAGE_TEMPLATE.substitute(
        tags=_format_groovy_string(convert_globs_to_regex(pipeline.tags)),
        secrets=_format_groovy_list(pipeline.publish_secrets),
        script=_format_groovy_string(main_scripts.format_publish_script()),
    )
    return _JENKINSFILE_TEMPLATE.substitute(
        machines="\n".join(
            _format_machine_function(pipeline, machine, number)
            for number, machine in enumerate(machines, 1)
        ),
        list=", ".join(f"machine{number}()" for number in range(1, len(machines) + 1)),
        pin_merge=_format_groovy_string(_PIN_MERGE),
        fetch=_format_groovy_string(_FETCH_TARGET_COMMAND),
        check=_format_groovy_string(main_scripts.format_check_script("jenkins")),
        builds=_format_job_table(pipeline.build_stage, machines),
        tests=test_stage if pipeline.gpu_test_stage else "",
        gather=_format_groovy_string(main_scripts.format_gather_script()),
        publish=publish_stage if pipeline.targets else "",
        output=OUTPUT_DIRECTORY,
        report=REPORT_PATH,
        read_only=READ_ONLY_ENV_VAR,
    )


def _format_groovy_string(text: str) -> str:
    """Return `text` as single-quoted Groovy literals, in which nothing is interpolated."""
    if len(text.encode()) > _MAX_STRING_BYTES:
        raise UsageError(
            f"a step or a table of jobs would have {len(text.encode()):,} bytes, "
            f"and the limit for Jenkins is {_MAX_STRING_BYTES:,}",
            "Move a long ci.before into a script, or lower ci.shards.",
        )
    # Groovy processes a backslash followed by u as a Unicode escape before it tokenizes strings.
    return " + ".join(map(_format_groovy_literal, re.split(r"(?<=\\)(?=u)", text)))


def _format_groovy_literal(text: str) -> str:
    text = text.replace("\\", "\\\\")
    if "\n" not in text:
        return "'" + text.replace("'", r"\'") + "'"
    return "'''" + re.sub(r"'(?='|\Z)|\A'", r"\\'", text) + "'''"


def _format_groovy_list(items: Iterable[str]) -> str:
    return f"[{', '.join(map(_format_groovy_string, items))}]"


def _format_machine_function(pipeline: Pipeline, machine: RunnerConfig, number: int) -> str:
    scripts = ScriptFormatter(pipeline, machine)
    label = " && ".join(n if re.fullmatch(r"[\w.-]+", n) else f'"{n}"' for n in machine.runner)
    entries = {
        "label": _format_groovy_string(label),
        "secrets": _format_groovy_list(machine.secrets),
        "install": _format_groovy_string(scripts.format_install_script()),
    }
    if machine in pipeline.build_stage:  # An agent's local cache persists between jobs.
        entries["build"] = _format_groovy_string(scripts.format_build_script(keep_objects=False))
    if machine in pipeline.gpu_test_stage:
        entries["test"] = _format_groovy_string(scripts.format_test_script())
    body = "".join(f"    {key}: {value},\n" for key, value in entries.items())
    return f"def machine{number}() {{\n  return [\n{body}  ]\n}}\n"


def _format_job_table(stage: Stage, machines: list[RunnerConfig]) -> str:
    lines = (
        f"\n{job.name} | {number} | {job.shard} | {job.timeout_minutes} | "
        f"{job.command_timeout_seconds}"
        for number, machine in enumerate(machines, 1)
        for job in stage.get(machine, ())
    )
    return _format_groovy_string("".join(lines) + "\n")
