"""Run the manybuild command line on a generated project."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from reuse.artifacts import Artifact, read_artifact
from reuse.model import Variant

COMMAND_TIMEOUT_SECONDS = 900  # Includes time to download a toolchain.
EXCLUDED_VARIABLES = (
    "MANYBUILD_SHARED_CACHE",
    "MANYBUILD_STORE",
    "MANYBUILD_READ_ONLY",
    "PYTHONDONTWRITEBYTECODE",
)


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class BuildResult:
    artifact: Artifact
    hit_count: int


def get_default_command() -> list[str]:
    """Return `MANYBUILD_TEST_EXECUTABLE`, or else this interpreter's manybuild."""
    executable = os.environ.get("MANYBUILD_TEST_EXECUTABLE")
    return [executable] if executable else [sys.executable, "-m", "manybuild"]


class Checkout:
    """A project directory with its own object cache and output directory, all under `root`.

    manybuild keys build directories on the project's path, so the first build in a new `root`
    is cold. `name` must be unique among the projects that use `cache_directory`.
    """

    def __init__(self, command: list[str], cache_directory: Path, root: Path, name: str) -> None:
        root.mkdir()
        self.command, self.cache_directory, self.root = command, cache_directory, root
        self.source_directory = root / name

    def run_command(self, subcommand: str, *arguments: str) -> str:
        command = [*self.command, subcommand, str(self.source_directory), *arguments]
        environment = {k: v for k, v in os.environ.items() if k not in EXCLUDED_VARIABLES} | {
            "MANYBUILD_CACHE": str(self.cache_directory),
            "MANYBUILD_OBJECT_CACHE": str(self.root / "object-cache"),
            # Without cached bytecode, each run would compile manybuild's modules again.
            "PYTHONPYCACHEPREFIX": str(self.cache_directory / "bytecode"),
            "GIT_CEILING_DIRECTORIES": str(self.root),
        }
        try:
            process = subprocess.run(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=COMMAND_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise CommandError(str(error)) from None
        if process.returncode:
            logs = sorted(self.root.glob("dist/logs/*.log"))
            log_tails = "\n".join(path.read_text(errors="replace")[-1000:] for path in logs)
            raise CommandError(
                f"{shlex.join(command)} exited with status {process.returncode}\n"
                f"{process.stderr[-1500:]}\n{log_tails}"
            )
        return process.stdout

    def build_variants(self, *variants: Variant) -> dict[str, BuildResult]:
        """Build `variants` in one run, and return the results by variant name."""
        arguments = ["--json", "--jobs=2", f"--output={self.root / 'dist'}"]
        arguments += [f"--only=*{variant.name}" for variant in variants]
        results = {}
        for entry in json.loads(self.run_command("build", *arguments))["variants"]:
            (artifact_path,) = entry["artifacts"]
            artifact = read_artifact(Path(artifact_path))
            results[entry["axes"]["flavor"]] = BuildResult(artifact, entry["reused"])
        return results

    def run_shell(self, variant: Variant, shell_command: str) -> None:
        self.run_command("shell", f"--only=*{variant.name}", f"--command={shell_command}")


def remove_build_directories(cache_directory: Path, name: str) -> None:
    """Remove what checkouts called `name` left in the cache, without a `clean` run for each."""
    for directory in cache_directory.glob(f"work/{name}-*"):
        shutil.rmtree(directory, ignore_errors=True)
    for lock_file in cache_directory.glob(f"locks/project-{name}-*"):
        lock_file.unlink()
