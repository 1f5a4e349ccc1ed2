"""Redact secrets and the home directory from text that will be shared publicly."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from manybuild.plan.recipe import Recipe
from manybuild.util.redaction import create_redactor, get_secret_values

_SECRET_NAME_PATTERN = (
    r"token|secret|passw(?:or)?d|credential|(?:api|access|private|license)[_-]?key|_key|_auth"
)
_SECRET_NAME = re.compile(rf"(?:{_SECRET_NAME_PATTERN})s?(?![a-z])", re.IGNORECASE)
_MIN_INFERRED_SECRET_LENGTH = 6  # A value such as "true" would be redacted from every line.
_SECRET_ASSIGNMENT = re.compile(
    rf"""((?:{_SECRET_NAME_PATTERN})(?::[A-Z]+)?\\?["']?(?: ?= ?|(?<=["']): )\\?["']?"""
    r"|\bBearer |Authorization: \w+ "
    r"""|/t/(?=\w\w-)|[?&](?:sig|signature|x-amz-signature)=)[^\s"'&\\,]{6,}""",
    re.IGNORECASE,
)
_API_TOKEN = re.compile(
    r"\b(?:gh[opsur]_|github_pat_|glpat-|hf_|pypi-Ag|xox[abp]-)[\w-]{20,}|\bA[KS]IA[A-Z0-9]{16}\b"
)


class Redactor:
    def __init__(self, recipes: Iterable[Recipe]) -> None:
        secret_names: set[str] = set()
        settings = list(os.environ.items())
        for recipe in recipes:
            secret_names.update(recipe.build.secrets)
            settings += (
                (key, str(setting_value))
                for key, setting_value in (recipe.build.env | recipe.build.defines).items()
            )
        secrets = [
            value
            for name, value in settings
            if name in secret_names
            or (_SECRET_NAME.search(name) and len(value) >= _MIN_INFERRED_SECRET_LENGTH)
        ]
        self._redact = create_redactor([*secrets, *get_secret_values(secret_names)])
        home_paths = {str(Path.home()), str(Path.home().resolve())} - {"/"}
        home_alternatives = (
            "|".join(map(re.escape, sorted(home_paths, key=len, reverse=True))) or "(?!)"
        )
        self._home_pattern = re.compile(rf"(?:{home_alternatives})(?![\w.-])")

    def __call__(self, text: str) -> str:
        text = _API_TOKEN.sub("***", _SECRET_ASSIGNMENT.sub(r"\1***", self._redact(text)))
        return self._home_pattern.sub("~", text)
