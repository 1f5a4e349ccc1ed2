"""A real Dask scheduler and worker processes, on loopback."""

import json
import os
import subprocess
import sys

from manybuild.cache.directory import Cache
from support.process_control import log_contains, wait_until

_LOOPBACK = ("--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")


class LocalDaskCluster:
    def __init__(self, directory, role_options=None):
        """`role_options` has extra arguments for the "scheduler" and for each "worker"."""
        self.directory, self.processes = directory, {}
        self._role_options = role_options or {}
        directory.mkdir()
        self.scheduler_file = directory / "scheduler.json"

    def __enter__(self):
        scheduler = self._start_process("scheduler", "scheduler", "--port=0", env={})
        wait_until(lambda: log_contains(self.scheduler_file, "}"), scheduler)
        self.address = json.loads(wait_until(lambda: self.scheduler_file.read_text()))["address"]
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def add_workers(self, *names, env=None):
        """Start the workers `names`. Their persistent caches share only the downloads."""
        shared_cache = Cache.from_environment()
        for name in names:
            worker_cache = Cache(shared_cache.root / "workers" / name)
            with shared_cache.acquire_lock("test-workers"):
                if not worker_cache.downloads_directory.exists():
                    (worker_cache.root / "locks").mkdir(parents=True, exist_ok=True)
                    shared_cache.downloads_directory.mkdir(exist_ok=True)
                    worker_cache.downloads_directory.symlink_to(shared_cache.downloads_directory)
                # Otherwise the worker would prune the shared downloads.
                (worker_cache.root / "pruned").touch()
            options = ("--no-nanny", "--nthreads=1", f"--name={name}")
            self._start_process(
                name,
                "worker",
                *options,
                env={"MANYBUILD_CACHE": str(worker_cache.root), **(env or {})},
            )
        for name in names:
            log = self.directory / f"{name}.log"
            wait_until(lambda log=log: log_contains(log, "Registered to"), self.processes[name])

    def _start_process(self, name, role, *options, env):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *_LOOPBACK, *options]
        command += self._role_options.get(role, [])
        with (self.directory / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*command, f"--scheduler-file={self.scheduler_file}"],
                env={**os.environ, "DASK_TEMPORARY_DIRECTORY": str(self.directory), **env},
                cwd=self.directory,
                stdout=log,
                stderr=log,
            )
        return self.processes[name]
