"""Check each page: its commands parse, its configurations load, and its references exist."""

import os
import re
import runpy
import shlex
import tomllib

import pytest
from support import doc_runner
from support.doc_runner import PAGES, ROOT
from support.planning import plan_config

from manybuild.cli.main import COMMANDS, parse_arguments
from manybuild.config import load

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
TABLES = load.get_setting_types()
# The tables of pyproject.toml, and of the other tools whose files the manual shows.
THIRD_PARTY_TABLES = {"build-system", "project", "tool", "mirrors"}


def list_inline_tokens(page, token_type):
    children = (
        child for token in doc_runner.parse_markdown(page) for child in token.children or ()
    )
    return [child for child in children if child.type == token_type]


def iterate_manybuild_commands(page):
    """Yield the arguments of each manybuild command in the shell blocks of `page`."""
    for block in doc_runner.iterate_code_blocks(page):
        scripts = [block.text] if block.language in ("sh", "bash", "shell") else []
        scripts += [command for command, _ in doc_runner.parse_console_session(block.text)]
        for line in "\n".join(scripts).replace("\\\n", " ").splitlines():
            if "manybuild " not in line:
                continue
            lexer = shlex.shlex(re.sub(r" \d>", " >", line), posix=True, punctuation_chars=";&|<>")
            lexer.whitespace_split = True
            arguments = []
            for argument in [*lexer, ";"]:
                if argument.strip(";&|<>") or not argument:
                    arguments += [argument] if arguments or not re.match(r"\w+=", argument) else []
                    continue
                if arguments and os.path.basename(arguments[0]) == "manybuild":
                    yield arguments[1:]
                arguments = []


def test_generated_references_are_current():
    script = runpy.run_path(ROOT / "scripts/write_reference.py")
    for path, text in script["generate_pages"]().items():
        assert text == path.read_text("utf-8"), "run scripts/write_reference.py"


def test_commands_found_after_variables_and_operators(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```sh\nA=1 manybuild plan \\\n --only 'a|b' | head  # manybuild not\n```\n"
        "```console\n$ cd x && .venv/bin/manybuild lock >out\nmanybuild output\n```\n"
    )
    assert list(iterate_manybuild_commands(page)) == [["plan", "--only", "a|b"], ["lock"]]


@for_each_page
def test_each_command_line_parses(page):
    for arguments in iterate_manybuild_commands(page):
        try:
            parse_arguments(arguments)
        except SystemExit as exit:
            if exit.code:
                pytest.fail(f"manybuild {shlex.join(arguments)}")


@for_each_page
def test_configs_load_and_complete_configs_plan(page):
    for block in doc_runner.iterate_code_blocks(page):
        document = tomllib.loads(block.text) if block.language == "toml" else {}
        manybuild_table = document.get("tool", {}).get("manybuild", document)
        load.parse_config(
            {k: v for k, v in manybuild_table.items() if k not in THIRD_PARTY_TABLES}, page.name
        )
        if "matrix" in document:
            systems = ("pep517", "cmake", "bazel")
            assert plan_config(block.text, build_systems=systems, version="1.0").variants


@for_each_page
def test_referenced_settings_commands_and_options_exist(page, capsys):
    for span in (token.content for token in list_inline_tokens(page, "code_inline")):
        setting = re.fullmatch(r"(\w+)\.([a-z-]+)( = .*)?", span)
        if setting and setting[1] in TABLES and setting[2] not in ("sh", "log", "py", "yml"):
            assert setting[2] in TABLES[setting[1]], span
        command, *remaining_arguments = span.removeprefix("manybuild ").split() or [""]
        if re.match("manybuild [a-z]", span):
            assert command in COMMANDS, span
        if command in COMMANDS and (options := re.findall(r"(?<![\w-])--[a-z][\w-]*", span)):
            with pytest.raises(SystemExit):
                parse_arguments(
                    [
                        command,
                        *(
                            argument
                            for argument in remaining_arguments[:1]
                            if argument.islower() and argument.isalpha()
                        ),
                        "-h",
                    ]
                )
            assert set(options) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), span


@for_each_page
def test_links_resolve(page):
    links = [token.attrs["href"] for token in list_inline_tokens(page, "link_open")]
    for link in links + [token.attrs["src"] for token in list_inline_tokens(page, "image")]:
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), link
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, link


def test_readme_links_to_every_page():
    links = {
        token.attrs["href"].partition("#")[0]
        for token in list_inline_tokens(ROOT / "README.md", "link_open")
    }
    assert {str(page.relative_to(ROOT)) for page in PAGES} - links == {"README.md"}


def test_the_environment_reference_names_every_manybuild_variable():
    pattern = re.compile(r"MANYBUILD_[A-Z_]+")
    source_files = (path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".toml"))
    source_names = {
        name for path in source_files for name in pattern.findall(path.read_text("utf-8"))
    }
    documented_names = set(pattern.findall((ROOT / "docs/environment.md").read_text("utf-8")))
    assert "MANYBUILD_CACHE" in source_names
    assert source_names - documented_names == set()
