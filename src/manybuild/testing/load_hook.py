"""Import or dlopen one binary. The Python under test, possibly an old version, runs this script.

Its arguments are the file; its module's name or ""; the stems of the libraries that must resolve to
this environment, joined by ":"; and the modules to import first.
"""

import importlib
import os
import sys


def require_libraries_in_prefix(stems: "list[str]") -> None:
    """Exit if a library in `stems` was loaded from outside $MANYBUILD_PREFIX."""
    prefix = os.path.realpath(os.environ["MANYBUILD_PREFIX"])
    with open("/proc/self/maps", "rb") as mappings:
        paths = {os.fsdecode(line.split(None, 5)[-1].strip()) for line in mappings}
    for path in sorted(paths):
        if os.path.basename(path).partition(".so")[0] in stems and not path.startswith(prefix):
            sys.exit(f"cannot open shared object file of the requirement: {path} was used instead")


def main(path: str, module: str, required_stems: str, *first_modules: str) -> None:
    for name in first_modules:
        importlib.import_module(name)
    if module:
        importlib.import_module(module)
    else:
        import ctypes  # ctypes binds every symbol immediately, as an import does.

        ctypes.CDLL(path)
    if required_stems:
        require_libraries_in_prefix(required_stems.split(":"))


if __name__ == "__main__":
    main(*sys.argv[1:])
