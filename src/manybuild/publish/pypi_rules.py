"""PyPI's URLs and limits. The limits are those of warehouse's constants.py."""

from datetime import timedelta

UPLOAD_URLS = {
    "pypi": "https://upload.pypi.org/legacy/",
    "testpypi": "https://test.pypi.org/legacy/",
}
INDEX_URLS = {  # By upload host.
    "upload.pypi.org": "https://pypi.org/simple/",
    "test.pypi.org": "https://test.pypi.org/simple/",
}
# Defaults. No API reports the higher limits of an organization, or those granted on request.
MAX_FILE_BYTES = 100 << 20
MAX_PROJECT_SIZE = 10 << 30
MAX_RELEASE_AGE = timedelta(days=14)


def is_index_server(target: str) -> bool:
    """Return whether the `publish` target `target` uses PyPI's upload API."""
    return target in UPLOAD_URLS or target.lower().startswith(("http://", "https://"))
