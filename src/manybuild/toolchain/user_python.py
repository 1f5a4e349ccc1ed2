"""Find and probe the user's Python environment, as opposed to a managed interpreter."""

import json
import os
import shutil
import sys
from pathlib import Path

from msgspec import Struct, convert, field

from manybuild.errors import UsageError
from manybuild.util import process

_PROBE_SCRIPT = """
import json, os, sys, sysconfig
suffix = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
result = {"version": "%d.%d" % sys.version_info[:2] + suffix}
if sys.argv[1:]:
    import torch
    result["site"] = os.path.dirname(os.path.dirname(torch.__file__))
    result["abi"] = "cxx11" if torch.compiled_with_cxx11_abi() else "pre-cxx11"
print(json.dumps(result))
"""


class PythonEnvironment(Struct, frozen=True):
    version: str
    site_packages: str = field(name="site", default="")  # The directory that contains torch.
    abi: str = ""  # The C++ ABI of torch.


def find_user_python(requested_python: str | Path | None = None) -> Path:
    """Return the path of `requested_python`, or by default of the active environment's Python."""
    active_prefixes = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    candidates = [
        requested_python,
        *(f"{prefix}/bin/python" for prefix in active_prefixes if prefix),
    ]
    is_tool_environment = "pipx" in sys.prefix or "/uv/tools/" in sys.prefix
    if sys.prefix != sys.base_prefix and not is_tool_environment:
        candidates.append(sys.executable)  # Installed in an environment that is not activated.
    name = next(filter(None, candidates), "python3")
    if not (python_path := shutil.which(name)):
        raise UsageError(
            f"no Python executable found at {name}", "Pass the interpreter's path with --python."
        )
    return Path(python_path).absolute()


def probe_python_environment(python: Path, *, needs_torch: bool) -> PythonEnvironment:
    """Run `python` to get its version and, if `needs_torch`, the location and ABI of its torch."""
    script_arguments = ["torch"] if needs_torch else []
    try:
        output = process.check_output(
            [python, "-c", _PROBE_SCRIPT, *script_arguments], cwd=Path("/")
        )
    except process.CommandError as error:
        raise UsageError(
            f"the project builds against torch, which {python} cannot import"
            if needs_torch
            else f"{python} failed to run",
            *error.details[-1:],
            "Install torch in that environment, or select another environment with --python.",
        ) from None
    return convert(json.loads(output.splitlines()[-1]), PythonEnvironment)
