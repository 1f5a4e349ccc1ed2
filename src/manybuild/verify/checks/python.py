"""Check that extension modules are compatible with the artifact's Python tags."""

import re

lazy from abi3info import DATAS, FUNCTIONS  # type: ignore[import-untyped]

from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.binary.binary_info import BinaryInfo
from manybuild.compat.python_version import PythonVersion, parse_tag_minor
from manybuild.errors import Finding, format_truncated_list
from manybuild.package.wheel_file import STABLE_ABIS, is_wheel_compatible
from manybuild.verify.context import CheckContext, Findings, WarningFinding

_EXTENSION_SUFFIX = re.compile(r"\.(?:cpython-(\d+[a-z]*)-[^.]+|(abi3t?)[^.]*)\.so$")
_FIRST_ABI3T_MINOR = 15
# These functions accept a PyModuleDef, whose layout differs in free-threaded Python (PEP 803).
_ABI3T_FORBIDDEN_SYMBOLS = {"PyModuleDef_Init", "PyModule_Create2", "PyModule_FromDefAndSpec2"}
_RETAG_HINT = "Let the build backend choose the tag, and build with the variant's own `python`."


def _get_filename_abi_tag(binary: BinaryInfo) -> str | None:
    """Return the ABI tag in the file name of `binary`, or None if it has none."""
    suffix = _EXTENSION_SUFFIX.search(binary.name)
    return suffix and (suffix[2] or f"cp{suffix[1]}")


def check_python_tag(context: CheckContext) -> Findings:
    tags, python_version = context.declared_metadata.python_tags, context.expectations.python
    tag_summary = format_truncated_list(sorted(f"{interpreter}-{abi}" for interpreter, abi in tags))
    if python_version and not _supports_python(context, python_version):
        yield Finding(
            cause="python-tag-mismatch",
            evidence=f"this variant is for Python {python_version}, and the artifact is tagged "
            f"{tag_summary}",
            fix=_RETAG_HINT,
        )
    modules: dict[str, dict[str | None, str]] = {}
    for binary in context.project_binaries:
        if binary.kind == "extension":
            paths_by_abi = modules.setdefault(_EXTENSION_SUFFIX.sub("", binary.path), {})
            paths_by_abi[_get_filename_abi_tag(binary)] = binary.path
    incompatible_modules = [
        paths_by_abi
        for paths_by_abi in modules.values()
        if not all(_is_importable(paths_by_abi, *tag) for tag in tags)
    ]
    if incompatible_modules:
        # Some wheels contain one copy of each module for each of several Python versions.
        is_multi_version = all(
            len(paths_by_abi) > 1 for paths_by_abi in incompatible_modules
        ) and all(abi == "none" for _, abi in tags)
        yield (WarningFinding if is_multi_version else Finding)(
            cause="python-tag-mismatch",
            evidence=f"the artifact is tagged {tag_summary}, and some matching Python versions "
            "cannot import "
            + format_truncated_list(
                path for paths_by_abi in incompatible_modules for path in paths_by_abi.values()
            ),
            fix=_RETAG_HINT,
        )


def _supports_python(context: CheckContext, python_version: str) -> bool:
    if context.artifact.kind == ArtifactKind.WHEEL:
        return is_wheel_compatible(context.artifact.path.name, python_version)
    return any(
        abi == PythonVersion.parse(python_version).abi_tag
        for _, abi in context.declared_metadata.python_tags
    )


def _parse_minor_version(interpreter: str) -> int:
    """Return 12 for the tag cp312, and 0 for one without a minor version."""
    return parse_tag_minor(interpreter) or 0


def _is_importable(paths_by_abi: dict[str | None, str], interpreter: str, abi: str) -> bool:
    # Pythons before 3.15 do not search for the suffix .abi3t.so.
    if None in paths_by_abi or (
        "abi3t" in paths_by_abi and _parse_minor_version(interpreter) >= _FIRST_ABI3T_MINOR
    ):
        return True
    if abi in paths_by_abi and abi != "abi3t":
        return True
    if "abi3" in paths_by_abi:
        return not abi.endswith("t")  # Free-threaded Pythons do not load abi3 modules.
    return abi == "none" and interpreter in paths_by_abi


def declares_stable_abi(context: CheckContext) -> bool:
    # A version-independent package has this layout instead of a tag.
    if context.artifact.kind == ArtifactKind.CONDA:
        return any(binary.path.startswith("site-packages/") for binary in context.project_binaries)
    tags = context.declared_metadata.python_tags
    return any(abi in STABLE_ABIS or (abi == "none" and name == "py3") for name, abi in tags)


def list_stable_abi_binaries(context: CheckContext) -> list[tuple[BinaryInfo, list[str]]]:
    """Return each binary that must conform to the stable ABI, with its imports from Python."""
    is_tagged = any(_parse_minor_version(name) for name, _ in context.declared_metadata.python_tags)
    # Without abi3 in the tag, `check_python_tag` handles version-specific modules.
    return [
        (binary, imported_symbols)
        for binary in (context.native_binaries if is_tagged else context.project_binaries)
        if is_tagged
        or (binary.kind == "extension" and _get_filename_abi_tag(binary) in (None, *STABLE_ABIS))
        if (imported_symbols := [n for n in binary.symbols.imported if n.startswith(("Py", "_Py"))])
    ]


def check_stable_abi(context: CheckContext) -> Findings:
    tags = context.declared_metadata.python_tags
    tagged_minors = [minor for name, _ in tags if (minor := _parse_minor_version(name))]
    if not (binaries := list_stable_abi_binaries(context)):
        return
    is_abi3t = any(abi == "abi3t" for _, abi in tags)
    first_minor_by_symbol = {
        item.symbol.name: item.added.minor for item in (*FUNCTIONS.values(), *DATAS.values())
    }
    for binary, imported_symbols in binaries:
        newest_symbol = max(sorted(imported_symbols), key=lambda n: first_minor_by_symbol.get(n, 0))
        if unstable_symbols := sorted(
            name for name in imported_symbols if name not in first_minor_by_symbol
        ):
            yield Finding(
                cause="abi3-violation",
                evidence=f"the wheel targets the stable ABI, and {binary.path} uses "
                f"{format_truncated_list(unstable_symbols)}, outside the stable ABI",
                fix="Define Py_LIMITED_API in every file, or build a wheel for each Python.",
            )
        elif is_abi3t and (
            forbidden_symbols := sorted(_ABI3T_FORBIDDEN_SYMBOLS.intersection(imported_symbols))
        ):
            yield Finding(
                cause="abi3-violation",
                evidence=f"the wheel is tagged abi3t, and {binary.path} uses "
                f"{format_truncated_list(forbidden_symbols)}, "
                "whose PyModuleDef has a different layout in free-threaded Python",
                fix="Define Py_TARGET_ABI3T and export a PyModExport function, or tag it abi3.",
            )
        elif tagged_minors and first_minor_by_symbol[newest_symbol] > min(tagged_minors):
            yield Finding(
                cause="abi3-violation",
                evidence=f"the wheel is tagged for Python 3.{min(tagged_minors)}, and "
                f"{binary.path} uses "
                f"{newest_symbol}, which is stable from 3.{first_minor_by_symbol[newest_symbol]}",
                fix=f"Tag it cp3{first_minor_by_symbol[newest_symbol]}-abi3, or set Py_LIMITED_API "
                "to the older version.",
            )
