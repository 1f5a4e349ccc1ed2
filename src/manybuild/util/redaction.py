"""Recognize secrets in each of their encodings, and credentials in URLs."""

import base64
import json
import mmap
import os
import re
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote

_MIN_REDACTED_LENGTH = 4  # Redacting "1" would corrupt the log and reveal the value.
_MIN_SEARCHED_LENGTH = 8  # A shorter value, such as a user name, occurs in many files by chance.
_BASE64_LINE_WIDTHS = (64, 76)  # The defaults of `openssl base64` and `base64`.
# Unlike in free text, the end of the URL is known, so a password may contain / and @.
_ADDRESS_CREDENTIALS = re.compile(r"(?<=://).*@|\?.*", re.DOTALL)
# An SSH user name is not a secret, and neither is a reference to an environment variable.
_VARIABLE_REFERENCE = r"\$\{+\w+\}+"
_URL_USERINFO = re.compile(
    rf"""(?<=://)(?!(?<=ssh://)[^:/@\s]+@|([^:/@\s]*:)?{_VARIABLE_REFERENCE}@)[^/@\s]+@(?:[^/@\s"',]+@)*"""
)
# conda channels have a token in the path, and signed URLs have one in the query.
_URL_TOKEN = re.compile(
    r"(/t/(?=\w\w-[0-9a-f]{8}-)|[?&](?:\w*token|api_?key|password|sig|[\w-]*signature)=)"
    r"[\w.%+=~-]+",
    re.IGNORECASE,
)
_URL = re.compile(r"(?:ssh)?://\S+")
_CREDENTIAL_NAME = re.compile(r"TOKEN|PASSWORD|SECRET|CREDENTIAL|_KEY\b", re.IGNORECASE)

# Shared by all runs, since another run's names can only cause more redaction.
_declared_secret_names: set[str] = set()


def strip_url_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _URL.sub(lambda url: _URL_TOKEN.sub(r"\1***", _URL_USERINFO.sub("", url[0])), text)


def strip_address_credentials(address: str) -> str:
    """Return `address`, a single user-specified URL, without its user information and query."""
    return _ADDRESS_CREDENTIALS.sub("", address) if "://" in address else address


def list_address_secrets(address: str) -> list[str]:
    """Return the parts of `address` that `strip_address_credentials` removes, and the password."""
    parts = [part.removesuffix("@") for part in _ADDRESS_CREDENTIALS.findall(address)]
    return [*parts, *(part.partition(":")[2] for part in parts)]


def get_secret_values(names: Iterable[str]) -> list[str]:
    """Return the values of the environment variables `names`, and the passwords in their URLs."""
    values = [os.environ[name] for name in names if os.environ.get(name)]
    userinfos = (match[0] for value in values for match in _URL_USERINFO.finditer(value))
    return [*values, *(userinfo[:-1].split(":", 1)[-1] for userinfo in userinfos)]


def list_encodings(secret: str) -> set[str]:
    """Return `secret` unmodified and stripped, each also in base64 and in escaped forms."""
    encodings = set()
    for text in {secret, secret.strip(), unquote(secret.strip())}:
        content = os.fsencode(text)
        encodings |= {
            text,
            *(text.replace("'", escaped) for escaped in ("'\"'\"'", "'\\''")),
            re.sub(r'(["\\$`])', r"\\\1", text),  # Between double quotes.
            re.sub(r"([^\w@%+=:,./-])", r"\\\1", text),  # Without quotes.
            repr(text)[1:-1],
            *(json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)),
            *(quote(content), quote(content, safe=""), quote_plus(content)),
            *_list_base64_fragments(content),
        }
    return encodings


def _list_base64_fragments(content: bytes) -> Iterable[str]:
    """Yield the base64 characters that depend only on `content`, for each byte alignment."""
    for offset in range(3) if len(content) >= _MIN_SEARCHED_LENGTH else ():
        start, end = (8 * offset + 5) // 6, 8 * (offset + len(content)) // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield (fragment := encode(bytes(offset) + content)[start:end].decode())
            if encode is base64.b64encode and not offset:
                for width in _BASE64_LINE_WIDTHS:
                    yield "\n".join(textwrap.wrap(fragment, width))


def get_search_patterns(names: Iterable[str]) -> dict[bytes, str]:
    """Map each encoded value of the environment variables `names` to its variable's name."""
    return {
        os.fsencode(encoding): name
        for name in names
        for value in get_secret_values([name])
        if len(value) >= _MIN_SEARCHED_LENGTH
        for encoding in list_encodings(value)
        if len(encoding) >= _MIN_SEARCHED_LENGTH
    }


def file_contains(path: Path, patterns: Iterable[bytes]) -> bool:
    """Return whether the file at `path` exists and contains one of `patterns`."""
    with (
        suppress(FileNotFoundError, ValueError),  # An empty file cannot be mapped.
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return any(content.find(pattern) >= 0 for pattern in patterns)
    return False


def declare_secret_names(names: Iterable[str]) -> None:
    """Make `create_environment_redactor` remove the values of the environment variables `names`."""
    _declared_secret_names.update(names)


def create_environment_redactor() -> Callable[[str], str]:
    """Return a redactor for the declared secrets, and variables matching `_CREDENTIAL_NAME`."""
    names = _declared_secret_names.union(filter(_CREDENTIAL_NAME.search, os.environ))
    return create_redactor(get_secret_values(names))


def create_redactor(secrets: Iterable[str]) -> Callable[[str], str]:
    """Return a function that removes `secrets`, and the credentials of any URL, from a string."""
    texts = {text for secret in secrets for text in (secret, *secret.splitlines())}
    patterns = {
        line
        for text in texts
        if len(text) >= _MIN_REDACTED_LENGTH
        for encoding in list_encodings(text)
        for line in encoding.splitlines()
        if len(line) >= _MIN_REDACTED_LENGTH
    }
    longest_first = sorted(patterns, key=len, reverse=True)

    def redact(text: str) -> str:
        for pattern in longest_first:
            text = text.replace(pattern, "***")
        return strip_url_credentials(text)

    return redact
