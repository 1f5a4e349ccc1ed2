"""Write readable YAML: multi-line strings as literal blocks, and no anchors."""

from typing import Any

import yaml  # type: ignore[import-untyped,unused-ignore]


class _Dumper(yaml.CSafeDumper):  # type: ignore[misc,unused-ignore]
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style="|" if "\n" in text else None
    ),
)


def format_yaml(document: dict[str, Any]) -> str:
    """Format `document` with an empty line between its top-level entries."""
    return "\n".join(
        yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, width=1 << 30)
        for key, value in document.items()
    )
