"""Detect the pip source of manybuild for GitHub jobs when `ci.install` is not set.

GitHub passes no variables to pull requests from forks, so the workflow must contain the source.
"""

import json
import os
import re
from importlib import metadata

from manybuild.util.redaction import strip_url_credentials

VARIABLE = "MANYBUILD_SOURCE"
SECRET = f"${{{{ secrets.{VARIABLE} }}}}"


def detect_source() -> str | None:
    """Return the workflow's pip source: $MANYBUILD_SOURCE, or this installation's origin URL."""
    source = os.getenv(VARIABLE, "").strip() or _read_installation_origin()
    if source and (source != strip_url_credentials(source) or "${{" in source):
        return SECRET
    return source


def _read_installation_origin() -> str | None:
    """Return a pip URL from direct_url.json (PEP 610), or None unless it is an HTTP(S) URL."""
    try:
        origin = json.loads(metadata.distribution("manybuild").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    if not re.match(r"https?://", url):
        return None
    return f"git+{url}@{commit}" if commit else url
