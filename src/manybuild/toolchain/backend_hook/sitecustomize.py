"""Replace uv's environment variables in each build backend that it starts.

uv passes its whole environment, with index credentials, to a requirement's `setup.py`. No uv option
prevents that, so this directory is on uv's PYTHONPATH. This module runs on the variant's Python.
"""

import json
import os
import sys


def _replace_environment() -> None:
    settings = json.loads(os.environ["MANYBUILD_BACKEND_SETTINGS"])
    if settings["rejection"]:
        print(settings["rejection"], file=sys.stderr, flush=True)
        os._exit(1)
    for name in settings["removed"]:
        os.environ.pop(name, None)
    os.environ.update(settings["variables"])
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    sys.path.remove(os.path.dirname(__file__))


# uv sets VIRTUAL_ENV for backends. A credential helper, such as keyring, inherits uv's environment.
if "VIRTUAL_ENV" in os.environ:
    _replace_environment()
