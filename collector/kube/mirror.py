"""A copy of a collection of the API, and how far it can be trusted."""

import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


class Mirror(Generic[T]):
    """Use it from the event loop only. During an outage it keeps what it last knew."""

    def __init__(self) -> None:
        self.items: dict[str, T] = {}  # By uid.
        self.is_synced = False  # A list is complete and its watch is open.
        self.heard_at: float | None = None  # By time.monotonic(). Up to 90 s old on a sound watch. None: never listed.
        self.failure = ""  # Why it is not synced; empty before the first answer and during a routine new list.
        self.is_forbidden = False
        self.on_changed: list[Callable[[T | None, T | None], None]] = []  # Old and new; None where it did not exist.
        self.on_sync_changed: list[Callable[[], None]] = []

    def put(self, uid: str, new: T | None) -> None:
        old = self.items.get(uid)
        if new is old or new == old:
            return
        if new is None:
            del self.items[uid]
        else:
            self.items[uid] = new
        for listener in self.on_changed:
            listener(old, new)

    def replace(self, items: Mapping[str, T]) -> None:
        self.heard_at = time.monotonic()
        for uid in [*(self.items.keys() - items.keys()), *items]:
            self.put(uid, items.get(uid))

    def hear(self) -> None:
        self.heard_at = time.monotonic()
        self._set_sync(True, "", False)

    def lose_sync(self, failure: str = "", *, is_forbidden: bool = False) -> None:
        self._set_sync(False, failure, is_forbidden)

    def _set_sync(self, *state: *tuple[bool, str, bool]) -> None:
        if state != (self.is_synced, self.failure, self.is_forbidden):
            self.is_synced, self.failure, self.is_forbidden = state
            for listener in self.on_sync_changed:
                listener()
