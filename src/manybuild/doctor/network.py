"""Check that package sources are reachable, with the clients and settings that builds use."""

import platform
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from manybuild.errors import ManybuildError
from manybuild.toolchain import conda, requests, uv


def check_package_sources(torch_indexes: Iterable[str]) -> dict[str, str]:
    """Map each package source to its error message, or to "" if it is reachable."""
    python_version, arch = "{}.{}".format(*sys.version_info), platform.machine()
    results = {}
    with tempfile.TemporaryDirectory() as directory:  # An empty cache forces a network request.
        minimal_request = requests.get_libraries_request(
            arch, requests.HOST_GLIBC, None, ["tzdata"]
        )
        sources: dict[str, Callable[[], object]] = {
            "conda-forge": partial(conda.solve_packages, minimal_request, Path(directory))
        }
        for index in ("", *torch_indexes):
            request = requests.PythonRequest(
                python=python_version, arch=arch, requires=("packaging",), torch_index=index
            )
            sources[index or "the Python index"] = partial(
                uv.resolve_pins,
                request,
                Path(sys.executable),
                Path(directory),
                index_packages=request.requires,
            )
        for name, query_source in sources.items():
            try:
                query_source()
                results[name] = ""
            except ManybuildError as error:
                results[name] = " ".join(map(str.strip, error.details)) or error.message
    return results
