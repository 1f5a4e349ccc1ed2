"""Compare two variants, artifacts or logs, or a matrix with that of a git revision."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from manybuild.api.plan import MatrixSelection, PlanOptions, plan_matrix
from manybuild.diagnose.log_reader import open_log
from manybuild.diff.changes import Change, ComparableValue, Description, diff_descriptions
from manybuild.diff.logs import describe_log
from manybuild.diff.revision import export_revision
from manybuild.diff.variants import MatrixChanges, describe_variant, diff_matrices
from manybuild.errors import UsageError, format_suggestion
from manybuild.project.git import find_checkout_root
from manybuild.toolchain.lockfile import read_lockfile
lazy from manybuild.diff.artifacts import describe_artifact

_ARTIFACT_SUFFIX = re.compile(r"\.(whl|conda|zip|tar(\.\w+)?|tgz|a|o|so(\.\d+)*|cubin|fatbin)$")

_logger = logging.getLogger(__name__)

type _Descriptions = dict[str, dict[str, ComparableValue]]
type _OperandKind = Literal["variants", "artifacts", "logs"]


class PairDiff(Struct, frozen=True, kw_only=True):
    kind: _OperandKind
    changes: tuple[Change, ...]


def diff_pair(
    first: str | Path, second: str | Path, options: PlanOptions | None = None
) -> PairDiff:
    """Compare `first` with `second`: two artifacts, two logs, or two variant ids of `options`."""
    kind, before, after = _describe_operands(str(first), str(second), options)
    _logger.info("comparing %s and %s as %s", first, second, kind)
    return PairDiff(kind=kind, changes=tuple(diff_descriptions(before, after)))


def diff_revision(base: str, options: PlanOptions | None = None) -> MatrixChanges:
    """Compare the matrix at the git revision `base` with that of the working tree of `options`."""
    options = options or PlanOptions()
    is_in_other_shard = _create_other_shard_filter(options)
    # `options.only` is applied afterwards, because a glob may match only removed variants.
    unfiltered_options = structs.replace(options, only=(), shard=None)
    selection = plan_matrix(unfiltered_options)
    base_descriptions = _describe_revision(base, unfiltered_options, selection.project.directory)
    globs = options.only or ["*"]
    before = _filter_by_id(base_descriptions, globs)
    after = _filter_by_id(_describe_matrix(selection), globs)
    if not before and not after:
        raise UsageError(
            f"--only {' '.join(globs)} matches no variant at {base} or in the working tree"
        )
    return diff_matrices(before, after).exclude_variants(is_in_other_shard)


def _describe_operands(
    first: str, second: str, options: PlanOptions | None
) -> tuple[_OperandKind, Description, Description]:
    if not any(os.path.isfile(name) or "/" in name or name == "-" for name in (first, second)):
        descriptions = _describe_matrix(plan_matrix(options))
        for variant_id in (first, second):
            if variant_id not in descriptions:
                raise UsageError(
                    f"{variant_id} is neither a file nor a variant",
                    format_suggestion(variant_id, descriptions),
                )
        return "variants", descriptions[first], descriptions[second]
    if _is_artifact(first) and _is_artifact(second):
        return "artifacts", describe_artifact(Path(first)), describe_artifact(Path(second))
    if _is_artifact(first) or _is_artifact(second):
        raise UsageError(
            f"cannot compare {first} with {second}: only one of them is an artifact",
            "Pass two artifacts, two logs or two variant ids.",
        )
    return "logs", _describe_log_file(first), _describe_log_file(second)


def _is_artifact(name: str) -> bool:
    if not os.path.isfile(name):
        return False
    if _ARTIFACT_SUFFIX.search(name):
        return True
    with open(name, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _describe_log_file(name: str) -> Description:
    with open_log(name) as stream:
        if description := describe_log(stream):
            return description
    raise UsageError(
        f"{name} contains no CMake or compiler command line",
        "Enable command logging with make VERBOSE=1, ninja -v, pip -v or set -x.",
    )


def _describe_matrix(selection: MatrixSelection) -> _Descriptions:
    lockfile = read_lockfile(selection.lock_file)
    return {
        variant.recipe.id: describe_variant(variant.recipe, selection.metadata, lockfile)
        for variant in selection.full_plan.variants
    }


def _describe_revision(
    revision: str, options: PlanOptions, project_directory: Path
) -> _Descriptions:
    """Describe each variant of `options` at `revision`, as if it were checked out in place."""
    if not (root := find_checkout_root(project_directory)):
        raise UsageError(f"--base requires a git checkout, and {project_directory} is not in one")
    config_file = options.config_file and options.config_file.resolve()
    with tempfile.TemporaryDirectory() as name:
        export_directory = Path(name).resolve()
        source_directories = [project_directory]
        if config_file and config_file.is_relative_to(root):
            source_directories.append(config_file.parent)
            config_file = export_directory / config_file.relative_to(root)
        _logger.info("exporting %s to %s", revision, export_directory)
        export_revision(root, revision, source_directories, export_directory)
        project = export_directory / project_directory.relative_to(root)
        if not project.exists() or (config_file and not config_file.exists()):
            return {}
        try:
            selection = plan_matrix(structs.replace(options, project=project, config=config_file))
            descriptions = _describe_matrix(selection)
        except UsageError as error:
            details = str(error).replace(f"{export_directory}/", "")
            raise UsageError(
                f"the project cannot be planned at {revision}",
                details.replace(str(export_directory), "."),
            ) from None
    for description in descriptions.values():
        for key, value in description.items():
            if isinstance(value, str):
                description[key] = value.replace(str(export_directory), str(root))
    return descriptions


def _filter_by_id(descriptions: _Descriptions, globs: Sequence[str]) -> _Descriptions:
    return {
        variant_id: description
        for variant_id, description in descriptions.items()
        if any(fnmatchcase(variant_id, glob) for glob in globs)
    }


def _create_other_shard_filter(options: PlanOptions) -> Callable[[str], bool]:
    """Return a predicate that tests whether a variant id is outside `options.shard`.

    A removed variant has no shard, so the first shard reports it.
    """
    if not options.shard:
        return lambda _: False
    selection, is_later_shard = plan_matrix(options), options.shard[0] > 1
    shard_ids = {recipe.id for recipe in selection.recipes}
    all_ids = {variant.recipe.id for variant in selection.full_plan.variants}
    return lambda variant_id: (
        variant_id not in shard_ids and (variant_id in all_ids or is_later_shard)
    )
