"""Check python.toml against conda-forge's builds of CPython."""

from .packages import get_minor_version, list_conda_records
from .report import CheckReport, Table


def check_python_table(table: Table, report: CheckReport) -> None:
    free_threaded: dict[str, bool] = {}
    for record in list_conda_records("python"):
        release = get_minor_version(record.version)
        is_free_threaded = str(record.build).endswith(f"_cp{release.replace('.', '')}t")
        free_threaded[release] = free_threaded.get(release, False) or is_free_threaded
    report.check_new_releases("python", table, free_threaded, "conda-forge")
    for release, entry in table.items():
        subject = f"python {release} free-threaded"
        if release not in free_threaded:
            report.add_unchecked(subject, "conda-forge has no such release")
        elif entry["free-threaded"] and not free_threaded[release]:
            # The build may exist without being packaged.
            report.add_unchecked(subject, "conda-forge has no such build")
        else:
            report.compare_values(
                subject, entry["free-threaded"], free_threaded[release], "conda-forge"
            )
    report.add_unchecked("python released, end-of-life", "no package states them")
