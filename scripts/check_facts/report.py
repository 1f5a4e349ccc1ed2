"""Print and count the results of the checks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from packaging.version import Version

TableEntry = dict[str, Any]
Table = dict[str, TableEntry]


class CheckReport:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def _print_result(self, kind: str, subject: str, text: str) -> None:
        self.counts[kind] += 1
        print(f"{kind:9} {subject}: {text}", flush=True)

    def compare_values(
        self, subject: str, table_value: object, actual_value: object, source: str
    ) -> None:
        if table_value == actual_value:
            self.counts["agree"] += 1
        elif isinstance(table_value, set) and isinstance(actual_value, set):
            differences = (
                ("the table", table_value - actual_value),
                (source, actual_value - table_value),
            )
            messages = [
                f"only {owner} has {', '.join(sorted(items))}"
                for owner, items in differences
                if items
            ]
            self._print_result("wrong", subject, "; ".join(messages))
        else:
            self._print_result(
                "wrong", subject, f"the table says {table_value}, {source} says {actual_value}"
            )

    def add_unchecked(self, subject: str, reason: str) -> None:
        self._print_result("unchecked", subject, reason)

    def add_unlisted(self, subject: str, source: str) -> None:
        self._print_result("unlisted", subject, f"{source} has it and the table does not")

    def check_new_releases(
        self, name: str, table: Table, releases: Iterable[str], source: str
    ) -> None:
        """Report the `releases` that are missing from `table` and newer than its oldest entry."""
        oldest_version = min(map(Version, table))
        for release in sorted(set(releases) - set(table), key=Version):
            if Version(release) > oldest_version:
                self.add_unlisted(f"{name} {release}", source)

    @contextmanager
    def catch_fetch_errors(self, subject: str) -> Iterator[None]:
        """Report a failure to fetch or read a package as an unchecked `subject`, and continue."""
        try:
            yield
        except AttributeError, KeyError, NameError, TypeError:
            raise  # A bug in this script or in a table's keys must not be reported as unchecked.
        except Exception as error:  # rattler's errors have no narrower common base
            self.add_unchecked(subject, f"{type(error).__name__}: {' '.join(str(error).split())}")

    def format_summary(self) -> str:
        kinds = ("agree", "wrong", "unlisted", "unchecked")
        return ", ".join(f"{self.counts[kind]} {kind}" for kind in kinds)
