"""Report the variants whose compiler has a known miscompilation."""

from collections.abc import Mapping

from manybuild.errors import format_truncated_list


def print_warnings(warnings_by_variant: Mapping[str, list[str]]) -> None:
    variants_by_warning: dict[str, list[str]] = {}
    for variant, warnings in warnings_by_variant.items():
        for warning in warnings:
            variants_by_warning.setdefault(warning, []).append(variant)
    for warning, variants in variants_by_warning.items():
        print(f"\nwarning: {format_truncated_list(variants)}: {warning}")
