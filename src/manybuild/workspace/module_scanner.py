"""A replacement for clang-scan-deps: print the C++20 modules that a source provides and imports.

clang-scan-deps would not receive the options that the compiler wrapper adds, and conda-forge has no
package for some versions of clang. This script parses the wrapper's preprocessed output.

Usage: module_scanner.py -format=p1689 -- COMPILER ARGUMENT...
"""

import json
import os
import re
import subprocess
import sys

# Preprocessing leaves no comments. Only a raw string can contain a line that resembles a directive,
# and the other literals are matched so that an R" within one starts no raw string.
_TOKEN = re.compile(
    r"""R"(?P<delimiter>[^\s()\\"]{0,16})\((?s:.*?)\)(?P=delimiter)"|"(?:[^"\\\n]|\\.)*"|'\\?"'"""
    r"|^[ \t]*(?P<export>export\s+)?(?:__preprocessed_)?(?P<keyword>module|import)\b"
    r"(?P<name>[\w.: \t]+?)(?:\[\[.*?\]\][ \t]*)?;",
    re.MULTILINE,
)
_DIRECTIVE_KEYWORD = re.compile(r"\n[ \t]*(?:export|module|import|__preprocessed_)")


def create_rule(text: str, source: str, object_path: str) -> dict[str, object]:
    """Return the P1689 rule for `text`, the preprocessed `source`."""
    provided_modules, required_modules, module_name = [], [], ""
    for match in _TOKEN.finditer(text) if _DIRECTIVE_KEYWORD.search(text) else ():
        name = re.sub(r"\s", "", match["name"] or "")
        if not name or "::" in name:
            continue
        if match["keyword"] == "import":
            required_modules.append(module_name + name if name.startswith(":") else name)
        elif name != ":private":
            module_name, _, partition = name.partition(":")
            if match["export"] or partition:
                is_interface = bool(match["export"])
                provided_modules.append(
                    {"logical-name": name, "is-interface": is_interface, "source-path": source}
                )
            else:  # An implementation unit implicitly imports its interface.
                required_modules.append(name)
    requires = [{"logical-name": name} for name in dict.fromkeys(required_modules)]
    return {"primary-output": object_path, "provides": provided_modules, "requires": requires}


def main() -> int:
    command = sys.argv[sys.argv.index("--") + 1 :]
    output_index = command.index("-o") + 1
    object_path = command[output_index]
    # The source is last, or in older versions of CMake follows -x c++.
    source = command[command.index("-c") - 1]
    source = command[-1] if source == "c++" else source
    command[output_index] = text_path = f"{object_path}.ii"
    command[command.index("-c")] = "-E"
    if status := subprocess.call([*command, "-w"]):
        return status
    with open(text_path, encoding="utf-8", errors="replace") as file:
        rule = create_rule(file.read(), source, object_path)
    os.unlink(text_path)
    json.dump({"version": 1, "revision": 0, "rules": [rule]}, sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
