"""`manybuild explain`"""

import argparse
import json
from collections.abc import Iterator

from manybuild import api
from manybuild.cli import formatting, selection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    selection.add_arguments(parser)
    parser.add_argument(
        "--all", action="store_true", help="also show the settings that have their default value"
    )


def run_command(arguments: argparse.Namespace) -> int:
    explanations = api.explain_variants(selection.parse_plan_options(arguments))
    if arguments.json:
        formatting.print_json({"variants": list(map(_explanation_to_json, explanations))})
        return 0
    for explanation in explanations:
        rows = list(_iterate_rows(explanation, show_defaults=arguments.all))
        print(f"{explanation.recipe.id}\n{formatting.format_table(rows, '  ')}\n")
    return 0


def _explanation_to_json(explanation: api.VariantExplanation) -> dict[str, object]:
    recipe = explanation.recipe
    settings = {
        setting.key: {"value": setting.value, "origin": setting.origin}
        for setting in explanation.settings
    }
    return {"id": recipe.id, "axes": recipe.axes, "recipe": recipe, "settings": settings}


def _iterate_rows(
    explanation: api.VariantExplanation, *, show_defaults: bool
) -> Iterator[tuple[str, str, str]]:
    """Yield the name, origin and value of each axis, setting and passed environment variable."""
    recipe = explanation.recipe
    for axis, value in recipe.axes.items():
        yield axis, "[matrix]", f'"{value}"'
    if torch := recipe.torch:
        yield "torch build", torch.index or "PyPI", f'"{torch.version}+{torch.accel_tag}"'
        yield "C++ ABI", "torch", f'"{recipe.abi}"'
    yield "label", "the axes, excluding package.default", f'"{recipe.label}"'
    for setting in explanation.settings:
        if show_defaults or not setting.is_static_default:
            value = "-" if setting.value is None else json.dumps(setting.value, ensure_ascii=False)
            yield setting.key, setting.detailed_origin, value
    for name, env_value in recipe.passed_env.items():
        yield f"${name}", "your environment", json.dumps(env_value)
