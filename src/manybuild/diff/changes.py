"""Compare two `Description` mappings, which the other modules of this package produce."""

from collections.abc import Mapping

from msgspec import Struct

# A set is compared by its members, and so is a tuple, unless only their order differs.
ComparableValue = str | int | bool | None | tuple[str, ...] | frozenset[str]
Description = Mapping[str, ComparableValue]


class Change(Struct, frozen=True, kw_only=True):
    """A change of `key`: `before` and `after` for a scalar, or `removed` and `added` members."""

    key: str
    before: ComparableValue = None
    after: ComparableValue = None
    removed: tuple[str, ...] = ()
    added: tuple[str, ...] = ()


def diff_descriptions(before: Description, after: Description) -> list[Change]:
    changes = []
    for key in dict.fromkeys([*before, *after]):
        old_value, new_value = before.get(key), after.get(key)
        old_members, new_members = _get_members(old_value), _get_members(new_value)
        if old_value == new_value or old_members == new_members == {}:
            continue
        if old_members is None or new_members is None or old_members == new_members:
            changes.append(Change(key=key, before=old_value, after=new_value))
        else:
            removed = tuple(member for member in old_members if member not in new_members)
            added = tuple(member for member in new_members if member not in old_members)
            changes.append(Change(key=key, removed=removed, added=added))
    return changes


def _get_members(value: ComparableValue) -> dict[str, None] | None:
    if isinstance(value, str | int):
        return None
    return dict.fromkeys(sorted(value) if isinstance(value, frozenset) else value or ())
