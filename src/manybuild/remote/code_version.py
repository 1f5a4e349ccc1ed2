"""Identify an installation of manybuild."""

import platform

import manybuild
from manybuild.util.code_digest import get_code_digest


def get_code_version() -> str:
    """Return a string that is equal on two hosts if they interpret recipes identically."""
    return f"manybuild {manybuild.__version__} ({get_code_digest()}) on {platform.machine()}"
