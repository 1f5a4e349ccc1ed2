"""Test an installed artifact."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from manybuild.artifacts.manifest import TestRecord
from manybuild.config.checks import GPU_TEST_KEY
from manybuild.host import gpus
from manybuild.plan.recipe import Recipe
from manybuild.testing import cmake_consumer, gpu_compatibility, load_test
from manybuild.testing.sandbox import Sandbox
from manybuild.util import process
from manybuild.util.variant_log import VariantLog
from manybuild.verify.context import CheckContext
from manybuild.verify.test_result import TestResult
from manybuild.workspace.workspace import Workspace


@contextmanager
def record_timed_test(records: list[TestRecord], recipe: Recipe, name: str) -> Iterator[None]:
    """Append a passed test `name` and its duration to `records`, unless the block raises."""
    start_time = time.monotonic()
    yield
    duration_seconds = round(time.monotonic() - start_time, 3)
    records.append(
        TestRecord(variant=recipe.id, name=name, result=TestResult.PASSED, seconds=duration_seconds)
    )


def _create_skipped_record(recipe: Recipe, name: str) -> TestRecord:
    return TestRecord(variant=recipe.id, name=name, result=TestResult.NOT_RUN, seconds=0)


def _get_test_commands(recipe: Recipe) -> dict[str, str]:
    commands = {"test.command": recipe.test.command, GPU_TEST_KEY: recipe.test.gpu_command}
    return {name: command for name, command in commands.items() if command}


def list_skipped_tests(recipe: Recipe) -> list[TestRecord]:
    """Return a "not run" record for each test of `recipe`, for an artifact this host cannot run."""
    names = [
        "install",
        "load",
        *_get_test_commands(recipe),
        *(f"consumer {c}" for c in recipe.test.consumers),
    ]
    return [_create_skipped_record(recipe, name) for name in names]


def run_tests(context: CheckContext, sandbox: Sandbox, workspace: Workspace) -> list[TestRecord]:
    recipe, log = sandbox.test_environment.recipe, workspace.log
    records: list[TestRecord] = []

    def skip_test(name: str, reason: str) -> None:
        log.write_line(f"manybuild: {name} not run: {reason}")
        records.append(_create_skipped_record(recipe, name))

    gpu_mismatch = gpu_compatibility.get_gpu_test_skip_reason(
        context.expectations.gpu_archs, recipe
    )
    if gpu_mismatch and recipe.cuda and gpus.list_nvidia_archs():
        # Tests that use any available GPU would fail because of the host, not the artifact.
        sandbox.env["CUDA_VISIBLE_DEVICES"] = "-1"
        log.write_line(f"manybuild: GPUs are hidden from the tests: {gpu_mismatch.evidence}")
    for binary in load_test.list_entry_points(context):
        name = f"load {context.get_install_path(binary.path)}"
        if reason := load_test.get_load_skip_reason(binary, context, sandbox):
            skip_test(name, reason)
        else:
            with record_timed_test(records, recipe, name):
                load_test.load_binary(binary, context, sandbox, log)
    for name in _get_test_commands(recipe):
        if name == GPU_TEST_KEY and gpu_mismatch:
            skip_test(name, gpu_mismatch.evidence)
            continue
        with record_timed_test(records, recipe, name):
            run_test_command(name, sandbox, log)
    for directory in recipe.test.consumers:
        with record_timed_test(records, recipe, f"consumer {directory}"):
            cmake_consumer.run_cmake_consumer(directory, sandbox, workspace)
    return records


def run_test_command(name: str, sandbox: Sandbox, log: VariantLog) -> None:
    recipe = sandbox.test_environment.recipe
    description = f"{name} on Python {recipe.python}" if recipe.python else name
    command = sandbox.wrap_command(
        recipe.platform.get_shell_command(_get_test_commands(recipe)[name])
    )
    process.run_logged(command, log, description, cwd=sandbox.test_environment.cwd, env=sandbox.env)
