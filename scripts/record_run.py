"""Build examples/saxpy, and write the final terminal output to docs/run.svg."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).parent.parent
COMMANDS = ["plan", "build", "inspect dist/*cu130-cp313*.whl | head -3"]
# An SVG that a page shows as an image cannot fetch a font.
SVG_TEMPLATE = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)


def copy_example_project(parent: Path) -> Path:
    directory = parent / "saxpy"
    shutil.copytree(ROOT / "examples/saxpy", directory, ignore=shutil.ignore_patterns("dist"))
    # Append a unique comment, so that no object from an earlier run is a cache hit.
    for source in (*directory.glob("src/*.cpp"), *directory.glob("src/*.cu")):
        source.write_text(f"{source.read_text()}// {uuid.uuid4()}\n")
    return directory


def capture_output(arguments: str, directory: Path) -> str:
    """Run manybuild with `arguments` in `directory`, and return its stdout.

    Progress is omitted: it goes to stderr, and a terminal erases it at the end.
    """
    command = f"{shlex.quote(sys.executable)} -m manybuild {arguments}"
    return subprocess.check_output(command, shell=True, cwd=directory, text=True).strip("\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = copy_example_project(Path(name))
        outputs = {arguments: capture_output(arguments, directory) for arguments in COMMANDS}
        capture_output("clean", directory)
    console = Console(record=True, width=94)
    for index, (arguments, output) in enumerate(outputs.items()):
        if re.search(r"(?<![\w.])/\w", output):
            raise SystemExit(f"the output contains a host-specific path:\n{output}")
        console.print(Text(("\n" if index else "") + f"$ manybuild {arguments}", "bold green"))
        console.print(Text(output))
    svg = console.export_svg(
        title="saxpy", theme=MONOKAI, code_format=SVG_TEMPLATE, unique_id="run"
    )
    (ROOT / "docs/run.svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
