"""Migrate cibuildwheel's builds: common options become settings, and the others become rules."""

from collections.abc import Iterator

from manybuild.init import cibuildwheel
from manybuild.init.config_builder import ConfigBuilder, ConfigEntry, RuleCondition
from manybuild.init.project_scan import ProjectScan
from manybuild.init.translation import OptionTranslator

MIGRATION_REASON = "from cibuildwheel"


def add_migrated_settings(
    builder: ConfigBuilder,
    scan: ProjectScan,
    cibw_options: cibuildwheel.CibuildwheelOptions,
    python_versions: list[str],
    host_arch: str,
) -> None:
    builds = [
        (python, arch)
        for arch in cibw_options.archs
        for python in python_versions
        if cibw_options.selects_build(python, arch)
    ]
    archs = list(dict.fromkeys(arch for _, arch in builds)) or [host_arch]
    if archs != [host_arch]:
        builder.set_value("matrix.arch", archs, MIGRATION_REASON)
    if unsupported_archs := [
        arch for arch in cibw_options.explicit_archs if arch not in (*cibw_options.archs, "all")
    ]:
        builder.add_note(
            f"cibuildwheel's archs {', '.join(unsupported_archs)} are not migrated: "
            "manybuild builds x86_64 and aarch64."
        )
    builder.add_note("Only cibuildwheel's builds for CPython on manylinux are migrated.")
    all_rows = [(python, arch) for arch in archs for python in python_versions]
    rows_by_entry: dict[str, tuple[ConfigEntry, list[tuple[str, str]]]] = {}
    for python, arch in all_rows:
        row_builder = OptionTranslator(
            scan, cibw_options.resolve_for_build(python, arch), python, arch
        ).builder
        if builds and (python, arch) not in builds:
            row_builder = ConfigBuilder([ConfigEntry(("skip",), "cibuildwheel skips it")])
        for note in row_builder.notes:
            builder.add_note(note)
        for entry in row_builder.entries:
            rows_by_entry.setdefault(repr(entry), (entry, []))[1].append((python, arch))
    for entry, rows in rows_by_entry.values():
        key = ".".join(entry.key)
        is_additive = key in ("build.requires", "toolchain.packages")
        for when in _generate_conditions(rows, python_versions, archs):
            if is_additive and not when:
                builder.extend_list(key, entry.value, MIGRATION_REASON)
            else:
                builder.set_value(
                    f"add.{key}" if is_additive else key, entry.value, MIGRATION_REASON, when
                )


def _generate_conditions(
    rows: list[tuple[str, str]], python_versions: list[str], archs: list[str]
) -> Iterator[RuleCondition]:
    pythons_by_arch = {
        arch: tuple(python for python, row_arch in rows if row_arch == arch) for arch in archs
    }
    is_arch_independent = len(set(pythons_by_arch.values())) == 1
    for arch, arch_pythons in list(pythons_by_arch.items())[: 1 if is_arch_independent else None]:
        # A plain 3.14 would match 3.14t too, and a glob does not.
        python_patterns = tuple(
            f"{python[:-1]}[{python[-1]}]"
            if f"{python}t" in set(python_versions) - set(arch_pythons)
            else python
            for python in arch_pythons
        )
        if arch_pythons:
            when: RuleCondition = (
                (("python", python_patterns),) if len(arch_pythons) < len(python_versions) else ()
            )
            yield when if is_arch_independent else (*when, ("arch", arch))
