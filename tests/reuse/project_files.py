"""Render the project of a scenario in one of its states, and write it to disk.

The source root holds the first variant's files. `build.before` replaces those that differ with
the ones in `variants/NAME/overlay`, so any feature can differ between variants.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from reuse.build_files import RENDERERS, Target
from reuse.model import EXTERNAL_ROOT, SOURCE_ROOT, Backend, Language, Scenario, Step, Unit, Variant

# No edit changes this unit, so every project has an object that a warm build can reuse.
CONSTANT_TARGET = Target(
    "constant", Language.C, Unit(source="int get_value(void) { return 1; }\n"), ()
)


def create_targets(scenario: Scenario, step: Step, variant: Variant) -> list[Target]:
    targets = [CONSTANT_TARGET]
    for feature in scenario.features:
        value = scenario.get_value(feature, step, variant)
        unit = feature.create_unit(value, f"{SOURCE_ROOT}/{feature.name}")
        language = scenario.languages[feature.name]
        targets.append(Target(feature.name, language, unit, scenario.common_flags))
    return targets


def render_sources(scenario: Scenario, targets: list[Target]) -> dict[str, str]:
    files = RENDERERS[scenario.backend](targets)
    for target in targets:
        files[target.source_path] = target.unit.source
        files |= {f"{target.name}/{path}": text for path, text in target.unit.files.items()}
    return files


def render_variant(
    variant: Variant, targets: list[Target], files: dict[str, str], base_files: dict[str, str]
) -> dict[str, str]:
    """Return the overlay and the script that turn `base_files` into `files`."""
    directory = f"variants/{variant.name}"
    overlay = {
        f"{directory}/overlay/{path}": text
        for path, text in files.items()
        if base_files.get(path) != text
    }
    commands = [f"rm {path}" for path in base_files if path not in files]
    if overlay:
        commands.append(f"cp -R {directory}/overlay/. .")
    for target in targets:
        commands += [f"(cd {target.name}; {command})" for command in target.unit.setup_commands]
    return overlay | {f"{directory}/setup.sh": "\n".join(commands) + "\n"}


def format_toml_table(header: str, settings: Mapping[str, object]) -> str:
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items() if value]
    return "\n".join([header, *lines]) + "\n"


def render_configuration(scenario: Scenario, targets: dict[Variant, list[Target]]) -> str:
    settings = {
        "toolchain.source": scenario.toolchain_source,
        "toolchain.compiler": scenario.compiler,
        "build.before": '. "./variants/$MANYBUILD_AXIS_FLAVOR/setup.sh"',
        "package.debug-symbols": "keep",  # So that symbols and debug information are compared.
        "verify.vendored": ["*"],  # Skips the checks and the loading of binaries.
    }
    if scenario.backend is Backend.SCRIPT:
        settings |= {
            "build.command": ". ./build.sh",
            "package.name": "generated",
            "package.version": "1.0",
        }
    if scenario.cuda_version:
        settings["build.gpu-archs"] = ["8.0"]
    tables = [format_toml_table("", settings)]
    if scenario.cuda_version:
        tables.append("verify.gpu-code = false\n")
    for variant in scenario.variants:
        axes = {
            "flavor": [variant.name],
            "python": variant.python and [variant.python],
            "accel": scenario.cuda_version and [f"cuda-{scenario.cuda_version}"],
        }
        tables.append(format_toml_table("[[matrix]]", axes))
        rule = {key: value for t in targets[variant] for key, value in t.unit.settings.items()}
        if rule:
            tables.append(format_toml_table("[[rule]]", {"when.flavor": variant.name} | rule))
    return "".join(tables)


def render_project(scenario: Scenario, step: Step, external_directory: Path) -> dict[str, str]:
    """Return the text of each file in the checkout, by relative path."""
    targets = {variant: create_targets(scenario, step, variant) for variant in scenario.variants}
    base_files = render_sources(scenario, targets[scenario.variants[0]])
    files = dict(base_files)
    for variant, variant_targets in targets.items():
        variant_files = render_sources(scenario, variant_targets)
        files |= render_variant(variant, variant_targets, variant_files, base_files)
    configuration = render_configuration(scenario, targets)
    return files | {"manybuild.toml": configuration.replace(EXTERNAL_ROOT, str(external_directory))}


def render_external_files(scenario: Scenario, step: Step) -> dict[str, str]:
    targets = create_targets(scenario, step, scenario.variants[0])
    return {path: text for target in targets for path, text in target.unit.external_files.items()}


def sync_directory(directory: Path, files: Mapping[str, str], preserve_mtime: bool = False) -> None:
    """Make `directory` hold exactly `files`, without writing to the unchanged ones."""
    for path in list(directory.rglob("*")):
        if path.is_file() and str(path.relative_to(directory)) not in files:
            path.unlink()
    for relative_path, text in files.items():
        path = directory / relative_path
        previous_status = path.stat() if path.exists() else None
        if previous_status and path.read_text() == text:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if previous_status and preserve_mtime:
            os.utime(path, ns=(previous_status.st_atime_ns, previous_status.st_mtime_ns))
