"""Parse the manual's code blocks, and run the commands that a page shows.

A `console` block is run and its output is compared. A block with `file=NAME` or `append=NAME` after
its language is written to that file. Other blocks are ignored.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from manybuild.project.locate import get_project_cache_key

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])

# Times, sizes, cache hits and the line numbers of evidence.
_VOLATILE_OUTPUT = re.compile(r"\b(\d+m)?[\d.]+s\b|\b[\d.]+ [kMG]?B\b|\b\d+/\d+\b|(?<=\| )\d+:")


class CodeBlock(NamedTuple):
    language: str
    options: dict[str, str]
    text: str
    section: str


def parse_markdown(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def iterate_code_blocks(page):
    section, tokens = "", parse_markdown(page)
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.tag == "h2":
            section = tokens[index + 1].content
        elif token.type == "fence":
            language, *options = token.info.split() or [""]
            pairs = (option.partition("=")[::2] for option in options)
            yield CodeBlock(language, dict(pairs), token.content, section)


def parse_console_session(text):
    """Yield each command after a `$ ` in `text`, with the output lines that follow it."""
    for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        command, output = re.fullmatch(r"((?:.*\\\n)*.*)\n((?s:.*))", part).groups()
        yield command, [line for line in output.splitlines() if line.strip()]


def find_missing_line(expected_lines, output):
    """Return the first of `expected_lines` that is missing from `output`, or None.

    `output` may have additional lines, and `...` matches any text.
    """

    def normalize_line(line):
        return " ".join(_VOLATILE_OUTPUT.sub("#", line).split())

    remaining_lines = map(normalize_line, output.splitlines())
    for line in expected_lines:
        pattern = ".*".join(re.escape(part.strip()) for part in normalize_line(line).split("..."))
        if line.strip() != "..." and not any(
            re.fullmatch(pattern, actual_line) for actual_line in remaining_lines
        ):
            return line
    return None


class DocRunner:
    """A shell that starts in a copy of manybuild's examples, with manybuild on the PATH."""

    def __init__(self, home):
        self.home, self.checkout = home, home / "manybuild"
        ignore = shutil.ignore_patterns("dist")
        shutil.copytree(ROOT / "examples", self.checkout / "examples", ignore=ignore)
        (home / "bin").mkdir()
        (home / "bin/manybuild").symlink_to(Path(sys.executable).with_name("manybuild"))
        (home / "bin/python3").symlink_to(Path(sys.executable).resolve())
        self.env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
        self.env |= {"PWD": str(self.checkout), "PATH": f"{home}/bin:{os.environ['PATH']}"}
        for role in ("AUTHOR", "COMMITTER"):
            self.env |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}

    @property
    def working_directory(self):
        return Path(self.env["PWD"])

    def run_page(self, page, section=""):
        """Run the blocks of `page` whose section heading starts with `section`."""
        selected_blocks = [
            block for block in iterate_code_blocks(ROOT / page) if block.section.startswith(section)
        ]
        assert any(block.language == "console" for block in selected_blocks)
        for block in selected_blocks:
            for option, mode in {"file": "w", "append": "a"}.items():
                if option in block.options:
                    with (self.working_directory / block.options[option]).open(mode) as file:
                        file.write(f"\n{block.text}" if mode == "a" else block.text)
            if block.language != "console":
                continue
            for command, expected_lines in parse_console_session(block.text):
                exit_code, output = self.run_command(command)
                should_fail = (
                    any(line.startswith("error: ") for line in expected_lines)
                    or "# fails" in command
                )
                assert bool(exit_code) == should_fail, f"$ {command}\n{output}"
                assert find_missing_line(expected_lines, output) is None, f"$ {command}\n{output}"

    def run_command(self, command):
        """Run `command`, and return its exit code and output.

        The working directory and the environment persist between calls, as in one shell.
        """
        env_file = self.home / "variables"
        result = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"trap 'env -0 >\"$0\"' EXIT\n{command}", env_file],
            cwd=self.working_directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.env = dict(entry.split("=", 1) for entry in env_file.read_text().split("\0")[:-1])
        print(f"$ {command}\n{result.stdout}")
        return result.returncode, result.stdout

    def remove_build_directories(self, cache):
        for directory in [*self.home.iterdir(), *self.checkout.glob("examples/*")]:
            shutil.rmtree(
                cache / "work" / get_project_cache_key(str(directory)), ignore_errors=True
            )
