"""Check rocm.toml against conda-forge's device libraries. Each GPU architecture needs one."""

import re

from .packages import get_newest_conda_packages
from .report import CheckReport, Table

DEVICE_LIBRARY_PATTERN = r"oclc_isa_version_([0-9a-f]+)\.bc"


def check_rocm_table(table: Table, report: CheckReport) -> None:
    libraries = get_newest_conda_packages("rocm-device-libs")
    comgr_packages = get_newest_conda_packages("rocm-comgr")
    # The table intentionally omits 5.3 to 5.6.
    recent_entries = {release: entry for release, entry in table.items() if release != "5.2"}
    report.check_new_releases("rocm", recent_entries, [*libraries, *comgr_packages], "conda-forge")
    table_archs = {arch for entry in table.values() for arch in entry["gpu-archs"]}

    for release, entry in table.items():
        subject = f"rocm {release} gpu-archs"
        with report.catch_fetch_errors(subject):
            if package := libraries.get(release):
                text = " ".join(package.list_files())
            elif package := comgr_packages.get(release):
                # The code object manager embeds the device libraries.
                text = package.read_files(r"libamd_comgr\.so\.")[0].decode("latin-1")
            else:
                report.add_unchecked(subject, "conda-forge has no such release")
                continue
            package_archs = {f"gfx{number}" for number in re.findall(DEVICE_LIBRARY_PATTERN, text)}
            # The table is a subset, so an architecture that no release lists is not missing.
            report.compare_values(
                subject, set(entry["gpu-archs"]), package_archs & table_archs, str(package)
            )
