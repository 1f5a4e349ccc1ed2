"""`manybuild.lock`: the resolved packages for each request."""

from pathlib import Path

import msgspec
from msgspec import Struct, field

from manybuild.config.load import read_toml
from manybuild.errors import UsageError
from manybuild.toolchain.requests import CondaRequest, PythonRequest
from manybuild.util.files import write_atomic
from manybuild.util.versioned_file import require_supported_version

LOCK_FORMAT_VERSION = 1
_HEADER = b"# Written by `manybuild lock`. Commit it, and leave editing it to that command.\n"


class Lockfile(Struct):
    conda: dict[CondaRequest, list[str]] = field(default_factory=dict)
    python: dict[PythonRequest, dict[str, list[str]]] = field(default_factory=dict)


class _CondaEntry(Struct):
    packages: list[str]
    request: CondaRequest


class _PythonEntry(Struct):
    pins: list[str]
    request: PythonRequest


class _LockfileDocument(Struct):
    version: int
    conda: list[_CondaEntry] = field(default_factory=list)
    python: list[_PythonEntry] = field(default_factory=list)
    hashes: dict[str, list[str]] = field(default_factory=dict)


def read_lockfile(path: Path) -> Lockfile | None:
    if not path.exists():
        return None
    document = read_toml(path)
    require_supported_version(path, document.get("version"), LOCK_FORMAT_VERSION)
    try:
        parsed_document = msgspec.convert(document, _LockfileDocument)
    except msgspec.ValidationError as error:
        fix = "Restore it from version control, or delete it and run manybuild lock."
        raise UsageError(f"{path} is not a valid lock file", str(error), fix) from None
    return Lockfile(
        {entry.request: entry.packages for entry in parsed_document.conda},
        {
            python_entry.request: {
                pin: parsed_document.hashes.get(pin, []) for pin in python_entry.pins
            }
            for python_entry in parsed_document.python
        },
    )


def write_lockfile(path: Path, lock: Lockfile) -> None:
    hashes: dict[str, set[str]] = {}
    for pins in lock.python.values():
        for pin, pin_hashes in pins.items():
            hashes.setdefault(pin, set()).update(pin_hashes)
    document = _LockfileDocument(
        LOCK_FORMAT_VERSION,
        [_CondaEntry(lock.conda[request], request) for request in sorted(lock.conda, key=repr)],
        [
            _PythonEntry(list(lock.python[python_request]), python_request)
            for python_request in sorted(lock.python, key=repr)
        ],
        {pin: sorted(hashes[pin]) for pin in sorted(hashes)},
    )
    write_atomic(path, _HEADER + msgspec.toml.encode(document))


def merge_lockfiles(previous_lock: Lockfile, new_lock: Lockfile, *, prune: bool) -> Lockfile:
    """Return `previous_lock` updated with `new_lock`.

    `prune` removes unused pins, but only for the platforms in `new_lock`.
    """
    platforms = {request.platform for request in new_lock.conda} if prune else set()
    archs = {request.arch for request in new_lock.python} if prune else set()
    return Lockfile(
        {
            lock_request: pins
            for lock_request, pins in previous_lock.conda.items()
            if lock_request.platform not in platforms
        }
        | new_lock.conda,
        {
            lock_request: pins
            for lock_request, pins in previous_lock.python.items()
            if lock_request.arch not in archs
        }
        | new_lock.python,
    )
