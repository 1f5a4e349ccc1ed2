"""Run single compiler calls through the object cache, and compare each with the plain compiler."""

import os
import re
import shlex
import shutil
import subprocess
from types import SimpleNamespace

from manybuild.cache.directory import Cache
from manybuild.compile.args import gcc
from manybuild.compile.args.command import Compiler
from manybuild.compile.cache.prefix_map import PrefixMap
from manybuild.compile.job_pool import JobPool
from manybuild.compile.session import CompileService, CompileSession, CompileStats
from manybuild.util.variant_log import VariantLog

DIRECT_HIT, HIT, MISS = "reused without preprocessing", "reused", "compiled"


class CompileHarness:
    def __init__(self, root, executable=None):
        self.root = root
        executable = str(executable or os.path.realpath(shutil.which("gcc")))
        is_clang = "clang" in os.path.basename(executable)
        command = (executable,) if is_clang else (executable, gcc.LITERAL_HEADER_PATHS)
        self.compiler = Compiler(
            kind="gcc", command=command, identity=executable, is_clang=is_clang
        )
        self.object_bytes = None  # The content of the last call's output.
        self.start_run()

    def start_run(self, *, verify_hits=False):
        """Discard all in-memory state, as a new process would."""
        self.compile_service = CompileService(JobPool(1), Cache(self.root), verify_hits=verify_hits)

    def get_source_directory(self, variant="a"):
        return self.root / "work" / variant / "src"

    def write_files(self, files, variant="a"):
        """Write `files` into the source directory of `variant`. None deletes a file."""
        for name, text in files.items():
            path = self.get_source_directory(variant) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                path.unlink(missing_ok=True)
            else:
                path.write_text(text + "\n")
        return self

    def run_command(self, command_line, *, variant="a", env=None, secrets=(), cwd="."):
        """Run `command_line`, and return the cache status from the log.

        `{src}` in it expands to the source directory.
        """
        source_directory = self.get_source_directory(variant)
        directory = source_directory.parent
        (directory / "tmp").mkdir(exist_ok=True)
        log = VariantLog(directory / "log")
        session = CompileSession(
            self.compile_service,
            {"cc": self.compiler},
            directory=directory,
            rank=0,
            job_count=1,
            log=log,
            stats=CompileStats(),
            secrets=secrets,
            observer=SimpleNamespace(record_call=lambda *_: None, record_files=list),
        )
        entries = [(str(self.root), "/manybuild"), (str(directory), "/manybuild/build")]
        session.variant.prefix_map = PrefixMap(entries)
        arguments = shlex.split(command_line.format(src=source_directory))
        self._cwd = os.path.normpath(source_directory / cwd)
        self._env = {"PATH": os.environ["PATH"], "PWD": self._cwd, **(env or {})}
        prefix_map_options = PrefixMap([*entries, (self._cwd, ".")]).format_options()
        self._plain_command = [*self.compiler.command, *prefix_map_options, *arguments]
        result = session.handle_call("cc", arguments, self._cwd, self._env)
        assert result.returncode == 0, result.stderr
        status = re.search(
            r"manybuild: (?:not cached \S+: (.*)|(compiled|verified|reused[\w ]*) \S+$)",
            log.path.read_text(),
            re.MULTILINE,
        )
        return status[1] or status[2]

    def compile_and_compare(self, options="", *, source="main.c", **settings):
        """Like `run_command`, and assert that the object equals that of an uncached compile."""
        output = self.get_source_directory(settings.get("variant", "a")).with_name("main.o")
        self.start_run()
        status = self.run_command(f"{options} -c {source} -o {output}", **settings)
        self.assert_equals_plain_compile(output)
        return status

    def assert_equals_plain_compile(self, output):
        self.object_bytes = output.read_bytes()
        depfile = output.with_suffix(".d")
        self.depfile = depfile.read_text() if depfile.exists() else None
        output.unlink()
        subprocess.run(
            self._plain_command, cwd=self._cwd, env=self._env, check=True, capture_output=True
        )
        assert self.object_bytes == output.read_bytes()
