"""Check nvidia.toml against the file lists of NVIDIA's wheels on PyPI."""

from fnmatch import fnmatchcase

from remotezip import RemoteZip

from .packages import TIMEOUT_SECONDS, get_newest_wheels
from .report import CheckReport, Table


def check_nvidia_table(table: Table, report: CheckReport) -> None:
    for component in table.values():
        globs = [f"{library}.so.*" for library in component["libraries"]]
        for distribution in component["cuda"].values():
            project, directories = distribution["project"], set()
            with report.catch_fetch_errors(project):
                for wheel in get_newest_wheels(project).values():
                    with RemoteZip(wheel.url, timeout=TIMEOUT_SECONDS) as archive:
                        paths = [path.rpartition("/") for path in archive.namelist()]
                    directories |= {
                        directory
                        for directory, _, name in paths
                        if any(fnmatchcase(name, glob) for glob in globs)
                    }
                expected = set(distribution["directories"])
                report.compare_values(f"{project} directories", expected, directories, "PyPI")
