"""Minimal test projects, and helpers that run manybuild's command line on them."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
import zipfile
from pathlib import Path

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/saxpy"

MODULE_SOURCE = """
#include <Python.h>
#ifdef __cplusplus
extern "C"
#endif
int answer(void);
static PyObject *get(PyObject *self, PyObject *none) { return PyLong_FromLong(answer()); }
static PyMethodDef methods[] = {{"answer", get, METH_NOARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", NULL, 0, methods};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModuleDef_Init(&module); }
"""
SCIKIT_BUILD_PYPROJECT = """
[build-system]
requires = ["scikit-build-core"]
build-backend = "scikit_build_core.build"
[project]
name = "tiny"
version = "1.0"
"""
PRINT_ANSWER_SETTING = (
    """test.command = 'python -c "import tiny; print(f\\"answer={tiny.answer()}\\")"'"""
)


def run_manybuild(*arguments, env=None, cwd=None):
    command = [sys.executable, "-m", "manybuild", *map(str, arguments)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def copy_example(name, directory):
    ignore = shutil.ignore_patterns("dist")
    shutil.copytree(EXAMPLE_DIRECTORY.with_name(name), directory, dirs_exist_ok=True, ignore=ignore)


def run_git(directory, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout


class VariantResult(dict):
    """One entry of `build --json`."""

    @property
    def log(self):
        return Path(self["log"]).read_text()

    @property
    def wheel(self):
        return next(Path(path) for path in self["artifacts"] if path.endswith(".whl"))

    @property
    def manifest(self):
        return json.loads(Path(f"{self.wheel}.manifest.json").read_text())

    @property
    def answer(self):
        """The value that the installed `tiny.answer()` returned."""
        return int(self.log.rpartition("\nanswer=")[2].split()[0])

    def read_wheel_members(self):
        with zipfile.ZipFile(self.wheel) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}

    def get_artifact(self, suffix):
        (path,) = (Path(path) for path in self["artifacts"] if path.endswith(suffix))
        return path

    def extract_archive(self, directory, suffix="x86_64.tar.gz"):
        """Extract the archive into `directory`, and return its top-level directory."""
        (directory := directory / f"{self['id']}{suffix}").mkdir(parents=True)
        subprocess.run(["tar", "-xf", self.get_artifact(suffix), "-C", directory], check=True)
        return next(directory.iterdir())

    def extract_binary(self, directory, suffixes=("libsaxpy.so", "-gnu.so", ".abi3.so")):
        """Extract the wheel's library, or else its module, into `directory`. Return its path."""
        names = self.read_wheel_members()
        name = next(name for suffix in suffixes for name in names if name.endswith(suffix))
        with zipfile.ZipFile(self.wheel) as archive:
            return Path(archive.extract(name, directory / self["id"]))


class Project:
    def __init__(self, directory):
        self.directory = directory
        self._unique_comment = f"/* {uuid.uuid4()} */\n"

    def write_files(self, files):
        for name, text in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # The unique comment prevents hits on other tests' objects in the shared cache.
            comment = self._unique_comment if name.endswith((".c", ".cpp", ".cu")) else ""
            path.write_text(textwrap.dedent(text) + comment)
        return self

    def write_config(self, text="", *, python=("3.12",)):
        """Write manybuild.toml from `text`, whose top-level keys must be dotted.

        A project with a `tiny` module gets a test command that prints its answer.
        """
        lines = [f"matrix.python = {json.dumps(python)}"]
        if (self.directory / "module.c").exists() and "test.command" not in text:
            lines.append(PRINT_ANSWER_SETTING)
        return self.write_files({"manybuild.toml": "\n".join([*lines, textwrap.dedent(text)])})

    def write_setuptools_project(
        self, source="int answer(void) { return 42; }\n", *, extension="", setup=""
    ):
        """Write the module `tiny`, with `answer` in core.c, which does not include Python.h."""
        script = f"""
            from setuptools import Extension, setup
            extension = Extension("tiny", ["module.c", "core.c"], {extension})
            setup(name="tiny", version="1.0", py_modules=[], ext_modules=[extension], {setup})
        """
        return self.write_files({"setup.py": script, "module.c": MODULE_SOURCE, "core.c": source})

    def write_cmake_project(self, sources, *, languages="C CXX", extra_cmake=""):
        """Write the module `tiny` for scikit-build-core. One of `sources` must define `answer`."""
        source_names = " ".join(name for name in sources if name.endswith((".c", ".cpp", ".cu")))
        cmake_lists = f"""
            cmake_minimum_required(VERSION 3.26)
            project(tiny LANGUAGES {languages})
            find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
            python_add_library(tiny MODULE WITH_SOABI module.c {source_names})
            install(TARGETS tiny DESTINATION .)
            {extra_cmake}
        """
        files = {
            "pyproject.toml": SCIKIT_BUILD_PYPROJECT,
            "CMakeLists.txt": cmake_lists,
            "module.c": MODULE_SOURCE,
        }
        return self.write_files(files | sources)

    def copy_saxpy_example(self, matrix=None, settings=""):
        """Copy the saxpy example, with `matrix` as its matrix and `settings` as an extra rule."""
        copy_example("saxpy", self.directory)
        if matrix is not None:
            original = (EXAMPLE_DIRECTORY / "manybuild.toml").read_text()
            matrix_table = f'[matrix]\npython = ["3.12"]\n{matrix}\n'
            other_tables = original[original.index("[build]") :]
            config = f"{matrix_table}{other_tables}\n[[rule]]\n{settings}"
            self.write_files({"manybuild.toml": config})
        return self

    def commit_all(self):
        run_git(self.directory, "init", "--quiet")
        run_git(self.directory, "add", "--all")
        run_git(self.directory, "commit", "--quiet", "--allow-empty", "--message=change")
        return self

    def run_command(self, command, *arguments, env=None):
        return run_manybuild(command, self.directory, *arguments, env=env)

    def run_plan(self, *arguments):
        result = self.run_command("plan", "--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def run_build(self, *arguments, env=None, status=0):
        """Run `build --json`, assert the exit code `status`, and return the variants by id."""
        result = self.run_command("build", "--json", *arguments, env=env)
        assert result.returncode == status, result.stderr
        return {
            entry["id"]: VariantResult(entry) for entry in json.loads(result.stdout)["variants"]
        }

    def build_single_variant(self, *arguments, env=None, status=0):
        (variant,) = self.run_build(*arguments, env=env, status=status).values()
        return variant
