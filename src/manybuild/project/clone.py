"""The cached clone of a git URL. It stores no remote and no credentials."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from manybuild.errors import ManybuildError
from manybuild.project.git import get_git_env
from manybuild.util import process
from manybuild.util.files import remove_tree
from manybuild.util.redaction import strip_url_credentials

_CANCELLATION_POLL_SECONDS = 0.1


def check_out_ref(url: str, ref: str, directory: Path) -> None:
    clone, clone_existed = _CachedClone(url, ref, directory), directory.exists()
    try:
        clone.update_checkout()
    except ManybuildError:
        # If `ref` exists on the server, the cached clone is corrupted or has stale git lock files.
        ls_remote_flags = [] if clone.is_commit_hash else ["--exit-code"]
        if not clone_existed or not clone.try_git(
            "ls-remote", *ls_remote_flags, "--", clone.url, ref
        ):
            raise
        remove_tree(directory)
        clone.update_checkout()


class _CachedClone:
    def __init__(self, url: str, ref: str, directory: Path) -> None:
        self._ref, self._directory = ref, directory
        self.is_commit_hash = bool(re.fullmatch(r"[0-9a-f]{7,40}", ref))
        self.url, self._options = url, []
        # git would write a password into the settings of each submodule with a relative URL.
        if match := re.match(r"https?://[^/]*@[^/]*/", url):
            host = strip_url_credentials(match[0])
            self.url = host + url[match.end() :]
            self._options = ["-c", f"url.{match[0].replace('=', '%3D')}.insteadOf={host}"]
        self._options += ["-c", f"remote.origin.url={self.url}"]

    def update_checkout(self) -> None:
        ref = self._ref
        self._directory.mkdir(parents=True, exist_ok=True)
        self._check_git("init", "--quiet")
        refspecs = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]
        fetch_args = ["fetch", "--quiet", "--prune", "--", self.url, *refspecs]
        if self.is_commit_hash and self.try_git("cat-file", "-e", f"{ref}^{{commit}}"):
            self.try_git(*fetch_args)  # Only for new tags: a local commit needs no network.
        else:
            self._check_git(*fetch_args)
            if not self.is_commit_hash or len(ref) == 40:  # A server cannot look up a short hash.
                self._check_git("fetch", "--quiet", "--", self.url, ref)
                ref = "FETCH_HEAD"
        self._check_git("checkout", "--quiet", "--force", "--detach", ref)
        self._check_git("submodule", "update", "--quiet", "--init", "--recursive", "--force")
        self._check_git("clean", "--quiet", "-ffdx")

    def try_git(self, *arguments: str) -> bool:
        """Run git with `arguments`, and return whether it succeeded."""
        return not self._run_git(arguments).returncode

    def _check_git(self, *arguments: str) -> None:
        if (result := self._run_git(arguments)).returncode:
            message = strip_url_credentials(f"cannot fetch {self.url}\n{result.stderr.strip()}")
            raise ManybuildError(*message.splitlines())

    def _run_git(self, arguments: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
        # If this repository is corrupted, git would fall back to a repository in a parent
        # directory, such as the home directory.
        env = get_git_env() | {"GIT_CEILING_DIRECTORIES": str(self._directory.parent)}
        # Unlike other subprocesses, git inherits the controlling terminal, to prompt for a
        # password.
        command = ["git", *self._options, *arguments]
        process.log_command(command, self._directory)
        with subprocess.Popen(
            command,
            cwd=self._directory,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as child:
            try:
                while True:
                    process.raise_if_stopping()
                    with suppress(subprocess.TimeoutExpired):
                        stdout, stderr = child.communicate(timeout=_CANCELLATION_POLL_SECONDS)
                        return subprocess.CompletedProcess(
                            command, child.returncode, stdout, stderr
                        )
            except BaseException:
                _terminate_process_tree(child.pid)
                raise


def _terminate_process_tree(pid: int) -> None:
    """Send SIGTERM, on which git removes its lock files, to `pid` and its descendants."""
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for member in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                member.terminate()
