"""Reduce JSON documents to key paths with their JSON types, and compare two such reductions."""

from fnmatch import fnmatchcase

JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Objects whose keys depend on the machine or on the package index. Each key is reduced to `*`.
VARIABLE_KEY_PATTERNS = (
    "doctor:/machine/programs",
    "lock file:/hashes",
    "site memo:/known/*/stamps",
)
# Containers whose content depends on the machine. Only their own type is recorded.
OPAQUE_PATTERNS = (
    *(f"doctor:/machine/{key}" for key in ("cuda", "cuda_libraries", "rocm", "variables")),
    "doctor:/machine/cpu_features",
    "doctor:/findings",
)
# Strings that scripts compare with constants. Their values are recorded beside their type.
ENUMERATION_PATTERNS = (
    *(f"*/{key}" for key in ("cause", "status", "result", "kind", "part", "support", "cxx_abi")),
    *(f"*/{key}/[[]]/name" for key in ("steps", "tests", "checks")),
    "*/changes/[[]]/key",
    "*/gpu_test",
    "*/listing",
)


def collect_key_paths(documents):
    """Map each key path in `documents`, a list of (name, JSON value), to the set of its types.

    A path reads `name:/key/[]/key`, where `[]` is any array index. Documents with one name merge.
    """
    key_paths = {}

    def visit_value(path, value):
        types = key_paths.setdefault(path, set())
        types.add(JSON_TYPES[type(value)])
        if isinstance(value, str) and _matches_any(path, ENUMERATION_PATTERNS):
            types.add(f'"{value}"')
        elif _matches_any(path, OPAQUE_PATTERNS):
            return
        elif isinstance(value, list):
            for item in value:
                visit_value(f"{path}/[]", item)
        elif isinstance(value, dict):
            has_variable_keys = _matches_any(path, VARIABLE_KEY_PATTERNS)
            for key, item in value.items():
                visit_value(f"{path}/{'*' if has_variable_keys else key}", item)

    for name, document in documents:
        visit_value(f"{name}:", document)
    return key_paths


def find_incompatibilities(expected, actual):
    """Describe each path of `expected` for which `actual` lost a type or a value, or added a type.

    Added paths and added enumeration values are compatible, as is a type for a path that was
    always null.
    """
    messages = []
    for path, expected_types in expected.items():
        actual_types = actual.get(path, set())
        if expected_types == {"null"} and actual_types:
            continue
        added_types = (actual_types - expected_types) & set(JSON_TYPES.values())
        if added_types or expected_types - actual_types:
            messages.append(
                f"{path}: expected {sorted(expected_types)}, got {sorted(actual_types)}"
            )
    return messages


def write_key_paths(file, key_paths):
    """Write one tab-separated line for each path."""
    lines = ("\t".join([path, *sorted(types)]) + "\n" for path, types in sorted(key_paths.items()))
    file.write_text("".join(lines))


def read_key_paths(file):
    rows = (line.split("\t") for line in file.read_text().splitlines())
    return {path: set(types) for path, *types in rows}


def _matches_any(path, patterns):
    return any(fnmatchcase(path, pattern) for pattern in patterns)
