"""Group variants that differ only in Python, so that they can share a `py3-none` or abi3 wheel."""

from collections.abc import Iterable
from concurrent.futures import Future

from manybuild.compat.release_database import parse_version
from manybuild.package.wheel_file import is_wheel_compatible
from manybuild.plan.recipe import Recipe
from manybuild.util import process_scope


def group_by_reuse_key(recipes: Iterable[Recipe]) -> list[list[Recipe]]:
    """Partition `recipes` into lists whose members differ only in their Python version."""
    recipes_by_key: dict[str, list[Recipe]] = {}
    for recipe in recipes:
        recipes_by_key.setdefault(recipe.compute_wheel_reuse_key(), []).append(recipe)
    return list(recipes_by_key.values())


class WheelReuseGroup:
    """Variants that may share a wheel.

    Members wait only for older Python versions, which start first, so they cannot deadlock.
    """

    def __init__(self, members: list[Recipe], shared_wheel_min_python: str | None) -> None:
        self.members = sorted(members, key=lambda member: member.interpreter.reuse_sort_key)
        self._covered_variants: dict[str, Future[list[Recipe]]] = {m.id: Future() for m in members}
        candidate_indexes = (
            index
            for index, member in enumerate(self.members)
            if shared_wheel_min_python
            and member.interpreter.version_info >= parse_version(shared_wheel_min_python)
        )
        leader_index = next(candidate_indexes, len(members))
        # Later members wait for the leader's wheel before starting a build.
        self._leaders = {
            member.id: self.members[leader_index] for member in self.members[leader_index + 1 :]
        }

    def has_leader(self, member: Recipe) -> bool:
        return member.id in self._leaders

    def find_covering_leader(self, member: Recipe) -> Recipe | None:
        leader = self._leaders.get(member.id)
        return leader if leader and member in self._covered_variants[leader.id].result() else None

    def find_covering_member(self, member: Recipe) -> Recipe | None:
        older_members = self.members[: self.members.index(member)]
        with process_scope.mark_waiting():
            return next(
                (
                    other
                    for other in older_members
                    if member in self._covered_variants[other.id].result()
                ),
                None,
            )

    def register_wheel(self, member: Recipe, wheel_name: str) -> list[Recipe]:
        """Return `member`, and the later members that `wheel_name` is the first to cover."""
        if self._covered_variants[member.id].done():  # The build of `member` is a retry.
            return self._covered_variants[member.id].result()
        index = self.members.index(member)
        already_covered = [
            m for other in self.members[:index] for m in self._covered_variants[other.id].result()
        ]
        later_members = self.members[index + 1 :]
        covered_variants = [
            member,
            *(
                m
                for m in later_members
                if is_wheel_compatible(wheel_name, m.interpreter_version)
                and m not in already_covered
            ),
        ]
        self._covered_variants[member.id].set_result(covered_variants)
        return covered_variants

    def mark_finished(self, member: Recipe) -> None:
        """Unblock the members that wait for `member`, if it has not registered a wheel."""
        if not self._covered_variants[member.id].done():
            self._covered_variants[member.id].set_result([])
