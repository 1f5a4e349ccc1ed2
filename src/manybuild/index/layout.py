"""The directory layout of an indexed output directory or a publishing target."""

CONDA_CHANNEL_DIRECTORY = "conda"
ARCHIVES_DIRECTORY = "archives"


def get_pip_index_path(label: str, naming: str) -> str:
    """Return the index directory for pip, given a recipe's `label` and `package.naming`.

    Given `1.0+cpu` and `1.0+cu128` in one index, pip would select whichever sorts last, so each
    local version label has a separate index. Labels in the project name can share one index.
    """
    return f"{label}/simple" if label and naming == "local" else "simple"
