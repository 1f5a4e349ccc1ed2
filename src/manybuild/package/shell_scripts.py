"""Make a shell script compute the install prefix from its own path."""

import re

_SHEBANG = re.compile(r"#! ?(?:/usr)?/bin/(?:env +)?(?:ba|da|k|z)?sh\b.*\n")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? *(['"\\]?)([A-Za-z_]\w*)""")
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#.*|['"]""")
_PREFIX_VARIABLE = "${manybuild_prefix}"
# The replacement text, keyed by the quote character that is open where the prefix occurs.
_EXPANSIONS = {"": f'"{_PREFIX_VARIABLE}"', '"': _PREFIX_VARIABLE, "'": f"'\"{_PREFIX_VARIABLE}\"'"}


def is_shell_script(text: str) -> bool:
    return bool(_SHEBANG.match(text))


def relocate_prefix(script: str, prefix: re.Pattern[str], relative_prefix: str) -> str:
    """Replace each match of `prefix` with `relative_prefix`, from the script's own directory.

    A match in a here-document with a quoted delimiter is not replaced, since the shell expands no
    variable there.
    """
    shebang, _, body = script.partition("\n")
    output: list[str] = []
    quote, here_document = "", None
    for line in body.split("\n"):
        if here_document:
            is_literal, delimiter = here_document.groups()
            output.append(line if is_literal else prefix.sub(_PREFIX_VARIABLE, line))
            here_document = None if line.strip() == delimiter else here_document
            continue
        relocated_line, position = "", 0
        for match in prefix.finditer(line):
            relocated_line += line[position : match.start()]
            relocated_line += _EXPANSIONS[_find_open_quote(quote + line[: match.start()])]
            position = match.end()
        output.append(relocated_line + line[position:])
        if not (quote := _find_open_quote(quote + line)) and not line.lstrip().startswith("#"):
            here_document = _HERE_DOCUMENT.search(line)
    if (relocated_body := "\n".join(output)) == body:
        return script
    directory = f'$(dirname "$(readlink -f "${{BASH_SOURCE:-$0}}")")/{relative_prefix}'
    return f'{shebang}\nmanybuild_prefix=$(readlink -f "{directory}")\n{relocated_body}'


def _find_open_quote(text: str) -> str:
    """Return the quote character that is not closed at the end of `text`, or ""."""
    return next((token for token in _QUOTED_OR_COMMENT.findall(text) if token in "'\""), "")
