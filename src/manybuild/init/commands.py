"""Translate commands and environment variables from cibuildwheel's container to the host."""

import re
from glob import iglob

from manybuild.init.project_scan import ProjectScan

PROJECT_PLACEHOLDER = r"\{(?:project|package)\}"
_QUOTED_STRING = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_VARIABLE_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_PACKAGE_MANAGER = r"(?:yum|dnf|microdnf|apt(?:-get)?|apk|zypper)"
PIP_COMMAND = r"(?:uv |python[\d.]* -m )?pip3?"
# Outside a container, these commands would modify the host or the shared build environment.
_INSTALL_COMMAND = re.compile(
    rf"\b({_PACKAGE_MANAGER}|sudo|rpm|dpkg|ldconfig|rustup|{PIP_COMMAND} +(un)?install|pipx)\b"
    r"|\b(make|ninja)\b.* install\b|--install\b"
)
_CONTAINER_PATH = re.compile(
    r"""(?:^|[\s=:"',]|-[IL])(/(?:usr/(?!bin/)|(?:opt|project|host|root|etc|home|output|io)\b)[^\s"':]*)"""
)


class UntranslatableOptionError(Exception):
    """A cibuildwheel option cannot be migrated. The message is the reason."""


def split_into_steps(commands: list[str]) -> list[str]:
    """Split `commands` at `&&`, `;` and newlines, unless that could change their meaning."""
    steps = []
    for command in filter(str.strip, commands):
        masked_command = re.sub(
            _QUOTED_STRING, lambda match: "_" * len(match[0]), command, flags=re.DOTALL
        )
        is_compound = re.search(r"\|\||[()`#]|<<|\{\s|\b(if|for|while|case)\b", masked_command)
        separators = [] if is_compound else list(re.finditer(r"&&|[;\n]", masked_command))
        offsets = [
            0,
            *(offset for separator in separators for offset in separator.span()),
            len(command),
        ]
        steps += [
            command[start:end].strip()
            for start, end in zip(offsets[::2], offsets[1::2], strict=True)
        ]
    return list(filter(None, steps))


def find_distro_packages(step: str) -> list[str] | None:
    """Return the packages that `step` installs with a system package manager, or None without one.

    The result includes the names from alternative branches for other distributions.
    """
    calls = re.findall(rf"\b{_PACKAGE_MANAGER}\s+([^;&|)\n]*)", step)
    argument_lists = [call.split() for call in calls]
    names = [
        argument
        for call in argument_lists
        if {"install", "add"} & set(call)
        for argument in call
        if re.fullmatch(r"\w[\w.+-]*", argument)
    ]
    return [name for name in names if name not in ("install", "add")] if calls else None


def expand_env_value(name: str, raw_value: str, previous_variables: dict[str, str]) -> str:
    """Return the value that the container's shell would assign to `name` from `raw_value`."""
    # A self-referencing variable, as in CFLAGS="$CFLAGS -g", is initially empty in the container.
    variables = {name: ""} | previous_variables
    referenced_names = {plain or braced for plain, braced in _VARIABLE_REFERENCE.findall(raw_value)}
    if name.startswith(("PIP_", "UV_", "CCACHE_", "SCCACHE_", "AUDITWHEEL_")):
        raise UntranslatableOptionError("manybuild manages installation, caching and wheel repair")
    if (
        name == "PATH"
        or referenced_names - set(variables)
        or re.search(r"`|\$[({]", _VARIABLE_REFERENCE.sub("", raw_value))
    ):
        raise UntranslatableOptionError(
            "the value depends on the container's environment variables or commands"
        )
    if path := find_container_path(raw_value):
        raise UntranslatableOptionError(f"the value refers to the container's {path}")
    value = _VARIABLE_REFERENCE.sub(lambda match: variables[match[1] or match[2]], raw_value)
    return value.strip() if name in referenced_names else value


def find_container_path(text: str) -> str | None:
    return match[1] if (match := _CONTAINER_PATH.search(text)) else None


def translate_step(step: str, scan: ProjectScan, *, in_project: bool) -> str:
    """Return `step` with `$MANYBUILD_PROJECT` in place of `{project}`.

    `in_project` specifies whether `step` runs in the project directory.
    """
    paths = re.findall(PROJECT_PLACEHOLDER + r"""["']?/([\w./*-]+)""", step)
    if in_project:
        paths += re.findall(r"(?:^|\s)([\w.][\w./-]*\.(?:sh|py))\b", step)
    require_paths(paths, scan)
    scripts_by_description = {"the command": step} | {
        path: scan.read_text(path) for path in paths if path.endswith(".sh")
    }
    for description, text in scripts_by_description.items():
        if match := _INSTALL_COMMAND.search(re.sub(r"(?m)^\s*#.*", "", text)):
            raise UntranslatableOptionError(
                f"{description} installs into the container ({match[0]})"
            )
        if path := find_container_path(text):
            raise UntranslatableOptionError(f"{description} uses the container's {path}")
    if "{wheel}" in step:
        raise UntranslatableOptionError("manybuild has no equivalent of {wheel}")

    def replace_placeholder(token: re.Match[str]) -> str:
        replacement_by_quote = {'"': "${MANYBUILD_PROJECT}", "'": "'\"$MANYBUILD_PROJECT\"'"}
        return re.sub(
            f"(?<!#){PROJECT_PLACEHOLDER}",
            replacement_by_quote.get(token[0][0], '"$MANYBUILD_PROJECT"'),
            token[0],
        )

    return re.sub(
        f"#({PROJECT_PLACEHOLDER})",
        r"\1",
        re.sub(f"{_QUOTED_STRING}|#?{PROJECT_PLACEHOLDER}", replace_placeholder, step),
    )


def require_paths(paths: list[str], scan: ProjectScan) -> None:
    for path in paths:
        if not any(iglob(path, root_dir=scan.directory, include_hidden=True)):
            raise UntranslatableOptionError(f"{path} does not exist in the project")
