"""rattler-build on the same project: a recipe with a variant and a test for each Python."""

import os
import shlex
import subprocess
from pathlib import Path

import msgspec

from benchmarks.cases import BenchmarkCase
from manybuild.util.files import hash_value


class RattlerBuild:
    def __init__(
        self,
        executable: Path,
        case: BenchmarkCase,
        source: Path,
        directory: Path,
        cache_directory: Path,
    ) -> None:
        self.executable, self.case, self.source = executable, case, source
        self.directory, self.cache_directory = directory, cache_directory
        directory.mkdir()
        variants = {"python": case.python_versions, "c_compiler_version": ["12"]}
        variants["cxx_compiler_version"] = ["12"]
        (directory / "variants.yaml").write_bytes(msgspec.yaml.encode(variants))

    def warm_cache(self) -> None:
        """Populate rattler-build's cache by creating the same environments for an empty build."""
        digest = hash_value([self.case.python_versions, self.case.conda_build_requires])
        marker = self.cache_directory / f"filled-{digest[:12]}"
        if not marker.exists():
            self._run_recipe("true", "pass")
            marker.touch()

    def build_packages(self) -> None:
        self._run_recipe(
            "python -m pip install . --no-deps --no-build-isolation", self.case.test_code
        )

    def _run_recipe(self, script: str, test_code: str) -> None:
        recipe = {
            "package": {"name": "timed", "version": self.case.version},
            "source": {"path": str(self.source), "use_gitignore": False},
            "build": {"script": script},
            "requirements": {
                "build": ["${{ compiler('c') }}", "${{ compiler('cxx') }}"],
                "host": ["python", "pip", *self.case.conda_build_requires],
                "run": ["python", *self.case.conda_run_requires],
            },
            "tests": [{"script": [f"python -c {shlex.quote(test_code)}"]}],
        }
        (self.directory / "recipe.yaml").write_bytes(msgspec.yaml.encode(recipe))
        command = [self.executable, "build", "--recipe", "recipe.yaml", "--channel", "conda-forge"]
        env = {**os.environ, "RATTLER_CACHE_DIR": str(self.cache_directory)}
        with (self.directory / "rattler-build.log").open("ab") as log:
            subprocess.run(command, cwd=self.directory, env=env, stdout=log, stderr=log, check=True)
