import os
import pty
import select
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.conda_tools import install_conda_packages

from manybuild.cli.examples import EXAMPLES
from manybuild.cli.main import COMMANDS, parse_arguments

ENV = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "TERM": "dumb"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_examples_parse(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    help_text = capsys.readouterr().out
    assert EXAMPLES[command]
    for example in EXAMPLES[command]:
        assert f"\n  manybuild {example}\n" in help_text
        assert (
            parse_arguments(shlex.split(example)).run.__module__
            == f"manybuild.cli.commands.{command}"
        )


def get_completed_lines(shell_command, setup, key_sequences, directory):
    """Type each of `key_sequences` into an interactive shell, and return the completed lines."""
    master_fd, terminal_fd = pty.openpty()
    env = os.environ | ENV | {"HOME": str(directory)}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal_fd)
    process = subprocess.Popen(["setsid", "-cw", *shell_command], cwd=directory, env=env, **streams)
    os.close(terminal_fd)

    def send_keys(text, expected_output):
        os.write(master_fd, text.encode())
        output = b""
        while expected_output not in output:
            assert select.select([master_fd], [], [], 120)[0], output
            output += os.read(master_fd, 4096)

    try:
        send_keys(f"{setup}; PS1=ready''%%\n", b"ready%")
        for index, line in enumerate(key_sequences):  # Ctrl-A, to put a command before the line.
            send_keys(f"{line}\x01>>completed echo \x05; echo done''{index}\n", b"done%d" % index)
    finally:
        os.close(master_fd)
        process.wait()
    return (directory / "completed").read_text().splitlines()


@pytest.fixture
def project_directory(project):
    return project.write_config('matrix.accel = ["cpu", "cuda-12.8"]').directory


COMPLETION_CASES = {
    "manybuild expl\t": "manybuild explain",
    "manybuild build --prof\t": "manybuild build --profile",
    "manybuild completion f\t": "manybuild completion fish",
    "manybuild plan --config many\t": "manybuild plan --config manybuild.toml",
    "manybuild build --only cp312-cu\t": "manybuild build --only cp312-cu128",
}


def test_bash_completes_commands_options_files_and_variants(project_directory):
    setup = 'eval "$(manybuild completion bash)"'
    assert get_completed_lines(
        ["bash", "--norc", "-i"], setup, COMPLETION_CASES, project_directory
    ) == list(COMPLETION_CASES.values())


def test_zsh_completion(project_directory, toolchains):
    zsh = install_conda_packages("zsh", "fish") / "bin/zsh"
    setup = 'bindkey -e; autoload compinit; compinit -u; eval "$(manybuild completion zsh)"'
    assert get_completed_lines([zsh, "-fi"], setup, COMPLETION_CASES, project_directory) == list(
        COMPLETION_CASES.values()
    )


def test_fish_completion(project_directory, toolchains):
    complete_commands = "".join(f"; complete -C '{keys.strip()}'" for keys in COMPLETION_CASES)
    fish_command = [
        install_conda_packages("zsh", "fish") / "bin/fish",
        "-Nc",
        f"manybuild completion fish | source{complete_commands}",
    ]
    env = os.environ | ENV | {"HOME": str(project_directory.parent)}
    completions = subprocess.check_output(
        fish_command, cwd=project_directory, env=env, text=True
    ).splitlines()
    assert [line.split()[0] for line in completions] == [
        line.split()[-1] for line in COMPLETION_CASES.values()
    ]
