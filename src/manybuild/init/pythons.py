"""Infer the values of the python axis."""

import datetime
import re
from collections.abc import Callable

from manybuild.compat.python_version import PythonVersion
from manybuild.compat.release_database import ReleaseDatabase, parse_version
from manybuild.init.cibuildwheel import CibuildwheelOptions
from manybuild.init.config_builder import ConfigBuilder
from manybuild.init.project_scan import ProjectScan


def add_python_axis(
    builder: ConfigBuilder,
    scan: ProjectScan,
    releases: ReleaseDatabase,
    torch_version: str | None,
    cibw_options: CibuildwheelOptions | None,
    today: datetime.date,
) -> list[str]:
    allowed_versions = [
        python
        for version, release in releases.python.items()
        if release.released and release.released <= today and scan.project.supports_python(version)
        for python in ([version, f"{version}t"] if release.free_threaded else [version])
    ]
    selection, reasons = allowed_versions, []

    def apply_filter(predicate: Callable[[str], object], reason: str) -> None:
        """Filter `selection` by `predicate`, unless the result would be empty."""
        nonlocal selection
        if (
            filtered_versions := list(filter(predicate, selection))
        ) and filtered_versions != selection:
            selection = filtered_versions
            reasons.append(reason)

    def is_explicitly_selected(python: str) -> bool:
        return bool(cibw_options and cibw_options.names_python_explicitly(python))

    def is_maintained(python: str) -> bool:
        return today <= (releases.python[PythonVersion.parse(python).release].end_of_life or today)

    def has_supported_abi(python: str) -> bool:
        version = PythonVersion.parse(python)
        # 3.13's free-threaded build was an experiment, for which most packages have no wheels.
        is_experimental = version.version_info == (3, 13)
        return not version.is_free_threaded or (supports_free_threading and not is_experimental)

    classifier_versions = re.findall(
        r"Programming Language :: Python :: (3\.\d+)", scan.metadata_text
    )
    newest_version = max(classifier_versions, key=parse_version, default="9")
    supports_free_threading = ":: Free Threading" in scan.metadata_text or bool(
        cibw_options and cibw_options.enables_free_threading()
    )
    if torch_version:
        apply_filter(
            lambda python: python in releases.torch[torch_version].python,
            "supported by this torch version",
        )
    if cibw_options:
        apply_filter(cibw_options.selects_python, "selected by cibuildwheel")
    apply_filter(
        lambda python: is_explicitly_selected(python) or is_maintained(python), "maintained"
    )
    apply_filter(lambda python: is_explicitly_selected(python) or has_supported_abi(python), "")
    apply_filter(
        lambda python: (
            is_explicitly_selected(python) or parse_version(python) <= parse_version(newest_version)
        ),
        f"the project's classifiers end at {newest_version}",
    )
    if scan.project.requires_python:
        reasons.insert(0, f"requires-python is {scan.project.requires_python}")
    if selection:  # Otherwise, planning reports why no version is possible.
        builder.set_value("matrix.python", selection, "; ".join(filter(None, reasons)))
    return selection
