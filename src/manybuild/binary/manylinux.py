"""The manylinux policies from auditwheel's table, and the minimum versions a binary requires."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

# The symbol versions that are required of each library.
SymbolVersions = Mapping[str, Sequence[str]]

_DYNAMIC_LOADER = re.compile(r"ld-linux.*|ld64\.so\.\d|ld-musl-.*|libc\.musl-.*")


class ManylinuxPolicy(Struct, frozen=True):
    name: str
    aliases: list[str]
    symbol_versions: dict[str, dict[str, list[str]]]  # By architecture and family.
    lib_whitelist: list[str]
    blacklist: dict[str, list[str]]  # Symbols missing from a library on some systems.

    @property
    def glibc(self) -> str:
        return self.name.removeprefix("manylinux_").replace("_", ".")

    def find_missing_versions(self, arch: str, versions: Iterable[str]) -> list[str]:
        families = self.symbol_versions.get(arch, {})
        parsed_versions = ((version, *version.partition("_")[::2]) for version in versions)
        return [
            full_version
            for full_version, family, number in parsed_versions
            if family in families and number not in families[family]
        ]


@cache
def load_policies() -> list[ManylinuxPolicy]:
    """Return the policies, oldest first.

    It reads auditwheel's data file, since importing auditwheel takes longer than inspecting most
    wheels.
    """
    auditwheel = find_spec("auditwheel")
    assert auditwheel
    assert auditwheel.origin
    policy_path = Path(auditwheel.origin).parent / "policy/manylinux-policy.json"
    all_policies = msgspec.json.decode(policy_path.read_bytes(), type=list[ManylinuxPolicy])
    return sorted(
        (p for p in all_policies if p.name != "linux"), key=lambda p: get_version_sort_key(p.glibc)
    )


def find_policy(glibc_version: str | None) -> ManylinuxPolicy | None:
    return next((policy for policy in load_policies() if policy.glibc == glibc_version), None)


def get_version_sort_key(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,9}", version))


def is_system_library(library: str) -> bool:
    return library in load_policies()[-1].lib_whitelist or bool(_DYNAMIC_LOADER.fullmatch(library))


def filter_system_versions(versions: SymbolVersions) -> set[str]:
    return {
        v
        for library, library_versions in versions.items()
        if is_system_library(library)
        for v in library_versions
    }


def find_newest_version(versions: Iterable[str], family: str) -> str | None:
    """Return the highest of `versions` in `family`, such as GLIBC or GLIBCXX."""
    # glibc 2.36 added packed relocations, under an unnumbered symbol version.
    normalized_versions = (
        version.replace("GLIBC_ABI_DT_RELR", "GLIBC_2.36") for version in versions
    )
    version_numbers = [
        m[1]
        for version in normalized_versions
        if (m := re.fullmatch(rf"{family}_([\d.]+)", version))
    ]
    return max(version_numbers, key=get_version_sort_key, default=None)


def find_oldest_policy(arch: str, versions: Iterable[str]) -> ManylinuxPolicy | None:
    required_versions = list(versions)
    compatible_policies = (
        p
        for p in load_policies()
        if arch in p.symbol_versions and not p.find_missing_versions(arch, required_versions)
    )
    return next(compatible_policies, None)


def get_tag_glibc_version(platform_tag: str) -> str | None:
    """Return the glibc version of `platform_tag`: 2.17 for manylinux2014 and manylinux_2_17."""
    if match := re.match(r"manylinux_(\d+)_(\d+)_", platform_tag):
        return f"{match[1]}.{match[2]}"
    return next(
        (p.glibc for p in load_policies() if platform_tag.partition("_")[0] in p.aliases), None
    )
