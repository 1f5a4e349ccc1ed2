"""Select an index server's upload credentials, as the environment variables that uv reads."""

import base64
import os
from urllib.parse import unquote, urlsplit

from manybuild.publish import pypi_rules

USERNAME_VARIABLE, PASSWORD_VARIABLE, TOKEN_VARIABLE = (
    f"UV_PUBLISH_{key}" for key in ("USERNAME", "PASSWORD", "TOKEN")
)
HINT = (
    f"Set {TOKEN_VARIABLE}, or {USERNAME_VARIABLE} and {PASSWORD_VARIABLE}. PyPI and TestPyPI "
    "receive only their own API tokens, and no other server receives those."
)
_TOKEN_USERNAME = "__token__"
_TOKEN_PREFIX = "pypi-"
# By upload host. After the prefix, warehouse's token is a macaroon in base64 that starts with its
# issuer's domain.
_ISSUER_PREFIXES = {
    "upload.pypi.org": f"{_TOKEN_PREFIX}AgEIcHlwaS5vcmc",
    "test.pypi.org": f"{_TOKEN_PREFIX}AgENdGVzdC5weXBpLm9yZw",
}


def select_credentials(upload_url: str) -> dict[str, str]:
    """Return the credentials in `upload_url`, or else the UV_PUBLISH_* values valid for its host.

    A publish job has one environment for all of its targets.
    """
    if credentials := get_url_credentials(upload_url):
        return credentials
    for names in ([TOKEN_VARIABLE], [USERNAME_VARIABLE, PASSWORD_VARIABLE]):
        credentials = {name: value for name in names if (value := os.getenv(name))}
        if credentials and _is_valid_for_host(credentials, urlsplit(upload_url).hostname):
            return credentials
    return {}


def _is_valid_for_host(credentials: dict[str, str], hostname: str | None) -> bool:
    secret = _get_username_and_password(credentials)[1].strip()
    for issuer_hostname, prefix in _ISSUER_PREFIXES.items():
        if secret.startswith(prefix):
            return hostname == issuer_hostname
    return hostname not in pypi_rules.INDEX_URLS or secret.startswith(_TOKEN_PREFIX)


def get_url_credentials(url: str) -> dict[str, str]:
    """Return the credentials in `url`.

    Credentials must not be passed on the command line, which every user of the host can read.
    """
    parts = urlsplit(url)
    if not parts.username:
        return {}
    password = unquote(parts.password) if parts.password else os.getenv(PASSWORD_VARIABLE, "")
    return {USERNAME_VARIABLE: unquote(parts.username), PASSWORD_VARIABLE: password}


def _get_username_and_password(credentials: dict[str, str]) -> tuple[str, str]:
    if token := credentials.get(TOKEN_VARIABLE):
        return _TOKEN_USERNAME, token
    return credentials.get(USERNAME_VARIABLE, ""), credentials.get(PASSWORD_VARIABLE, "")


def format_authorization(credentials: dict[str, str]) -> str:
    """Return the value of the HTTP header `Authorization`."""
    pair = ":".join(_get_username_and_password(credentials))
    return f"Basic {base64.b64encode(pair.encode()).decode()}"
