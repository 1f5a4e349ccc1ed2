"""Create a zip file of system information, recipes and logs for a bug report."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from manybuild.diagnose import tool_logs
from manybuild.diagnose.analyze import diagnose_log
from manybuild.diagnose.anonymize import Redactor
from manybuild.plan.recipe import Recipe
from manybuild.util.files import open_atomic


def write_report_bundle(
    target: Path,
    recipes: Sequence[Recipe],
    *,
    report: str,
    lock_file: Path,
    log_directory: Path,
    work_directory: Path,
) -> list[str]:
    """Write the redacted bundle to `target`, and return the names of its members."""
    redact = Redactor(recipes)
    with (
        open_atomic(target) as temp_path,
        zipfile.ZipFile(temp_path, "w", zipfile.ZIP_DEFLATED) as zip_file,
    ):
        for name, content in _list_bundle_members(
            recipes, report, lock_file, log_directory, work_directory
        ):
            with zip_file.open(name, "w", force_zip64=isinstance(content, Path)) as member:
                if isinstance(content, str):
                    member.write(redact(content).encode(errors="replace"))
                    continue
                with content.open(encoding="utf-8", errors="replace") as file:
                    while lines := file.readlines(1 << 20):
                        member.write(redact("".join(lines)).encode())
        return zip_file.namelist()


def _list_bundle_members(
    recipes: Sequence[Recipe],
    report: str,
    lock_file: Path,
    log_directory: Path,
    work_directory: Path,
) -> Iterator[tuple[str, str | Path]]:
    yield "machine.md", report
    if lock_file.exists():
        yield lock_file.name, lock_file
    for recipe in recipes:
        yield f"{recipe.id}/recipe.json", _format_json(recipe)
        if (log_path := log_directory / f"{recipe.id}.log").exists():
            yield f"{recipe.id}/build.log", log_path
            with log_path.open("rb") as stream:
                yield f"{recipe.id}/findings.json", _format_json(diagnose_log(stream))
        for name, path in tool_logs.list_shareable_logs(work_directory / recipe.id, recipe):
            yield f"{recipe.id}/{name}", path


def _format_json(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
