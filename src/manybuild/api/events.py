"""The event that any API function may pass to its `on_event` callback."""

from collections.abc import Callable

from msgspec import Struct


class Notice(Struct, frozen=True):
    """A message for the user that is not part of the result, such as a lock wait notice."""

    message: str


type NoticeHandler = Callable[[Notice], None]


def ignore_event(event: object) -> None:
    """Discard `event`. This is the default for `on_event`."""
