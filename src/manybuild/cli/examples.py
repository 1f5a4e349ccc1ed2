"""The examples at the end of each command's help."""

import argparse
import textwrap

# By command, with "" for the top-level help: the arguments and their description.
EXAMPLES = {
    "": {
        "init": "generate a configuration",
        "plan": "list the variants",
        "build": "build the variants into dist/",
        "build --help": "each command has its own options and examples",
    },
    "init": {
        "init": "write manybuild.toml for the current directory",
        "init --dry-run": "print the configuration without writing it",
        "init lib-1.0.tar.gz --config lib.toml": "for a third-party project",
    },
    "plan": {
        "plan": "all variants, including skipped ones",
        "plan --only '*cu128*' --json": "a subset, as JSON",
    },
    "explain": {"explain --only cp312-cu128": "the origin of each setting"},
    "lock": {"lock": "add missing pins", "lock --upgrade": "upgrade to the latest versions"},
    "build": {
        "build": "every variant, into dist/",
        "build --only 'cp312-*' -j 4": "one Python version, four compile jobs",
        "build lib-1.0.tar.gz --config lib.toml": "a third-party project",
        "build git+https://host/lib --local --install": "for this Python, torch and GPU",
    },
    "test": {
        "test": "run the GPU tests of the artifacts in dist/",
        "test --only '*-cu128' -o downloaded": "a subset, in another output directory",
    },
    "shell": {
        "shell --only cp312-cu128": "enter the environment of a failed build",
        "shell --only cp312-cu128 -c 'nvcc --version'": "run one command in that environment",
    },
    "inspect": {
        "inspect lib.whl": "its GPU architectures, C++ ABI and minimum glibc version",
        "inspect libfoo.so --json": "a shared library, as JSON",
    },
    "verify": {"verify dist/*.whl": "verify each wheel against its name and metadata"},
    "diagnose": {"diagnose build.log": "the cause, and a fix", "diagnose -": "read standard input"},
    "doctor": {
        "doctor --network": "also check the package sources",
        "doctor --bundle report.zip": "write a file for a bug report",
    },
    "diff": {
        "diff cp312-cpu cp312-cu128": "the settings of two variants",
        "diff old.whl new.whl": "two artifacts (or two logs)",
        "diff --base main": "the variants that this branch changes",
    },
    "report": {
        "report dist": "each variant's status, and the causes of failures",
        "report dist --html report.html": "as a single HTML page",
    },
    "image": {
        "image builder --only cp312-cu128": "a Dockerfile with the variant's toolchain",
        "image runtime --only cp312-cu128": "a Dockerfile with its artifact installed",
        "image compose": "a compose file with both images for every variant",
    },
    "container": {
        "container install STEP": "in a Dockerfile: install a toolchain or an artifact",
        "container run -- build": "in a builder image: build as the project's owner",
    },
    "ci": {
        "ci github --write": "write .github/workflows/manybuild.yml",
        "ci gitlab --check": "fail if .gitlab-ci.yml is out of date",
        "ci readme --write": "write the variants and their install commands to the README",
        "ci times": "record each variant's build time, to balance the shards",
    },
    "index": {
        "index dist": "then serve dist/ with any web server",
        "index dist --merge shard-1 shard-2": "first merge the outputs of other hosts",
    },
    "publish": {
        "publish dist --check": "check that the release is complete and verified",
        "publish dist --to s3://bucket/wheels --dry-run": "list the files that would be uploaded",
        "publish dist --to pypi --only '*-cpu'": "upload a subset of the variants",
    },
    "cache": {
        "cache": "disk usage by category",
        "cache --prune 10GB": "evict least recently used entries down to 10 GB",
    },
    "clean": {"clean": "this project's build directories", "clean --all": "the entire cache"},
    "schema": {
        "schema --link": "completion for manybuild.toml in your editor",
        "schema": "print the JSON Schema, for a validator",
    },
    "completion": {
        "completion bash": 'in ~/.bashrc: eval "$(manybuild completion bash)"',
        "completion zsh": 'in ~/.zshrc: eval "$(manybuild completion zsh)"',
        "completion fish": "in config.fish: manybuild completion fish | source",
    },
}


def add_examples(parser: argparse.ArgumentParser, command: str) -> None:
    examples = EXAMPLES[command]
    lines = [
        f"  # {description}\n  manybuild {arguments}" for arguments, description in examples.items()
    ]
    parts = [textwrap.fill(parser.epilog or ""), "\n".join(["examples:", *lines])]
    parser.epilog = "\n\n".join(filter(None, parts))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
