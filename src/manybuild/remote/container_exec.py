"""Run a command in the build environment of a running container.

Usage: python -m manybuild.remote.container_exec NAME=VALUE... -- PROGRAM [ARGUMENT...]
"""

import json
import os
import signal
import sys
from pathlib import Path

# On the container's tmpfs, because the environment includes secrets.
_ENVIRONMENT_FILE = Path("/dev/shm/manybuild-environment")


def save_environment(directory: Path, env: dict[str, str]) -> None:
    _ENVIRONMENT_FILE.touch(0o600)
    _ENVIRONMENT_FILE.write_text(json.dumps([str(directory), env]))


def main(arguments: list[str]) -> int:
    directory, env = json.loads(_ENVIRONMENT_FILE.read_text())
    separator_index = arguments.index("--")
    env |= dict(assignment.split("=", 1) for assignment in arguments[:separator_index])
    command = arguments[separator_index + 1 :]
    os.chdir(directory)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except FileNotFoundError:
        print(f"error: command not found in the build environment: {command[0]}", file=sys.stderr)
        return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
