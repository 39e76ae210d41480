"""Keeps sleeping and waking apart from changes to the model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from moemesh.engine.live.changes import POLL_SECONDS


@dataclass(eq=False)
class _Entry:
    is_exclusive: bool


class SleepGate:
    """A readers-writer lock, first come, first served. Changes share it; sleeping and waking each have it alone.

    A caller's `check` runs from time to time while it waits, and ends the wait by raising.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: list[_Entry] = []  # those that are inside, and then those that wait

    @property
    def has_several_callers(self) -> bool:
        """Those inside count, and those that wait."""
        return len(self._entries) > 1

    def shared(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        return self._entered(_Entry(is_exclusive=False), check)

    def exclusive(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        return self._entered(_Entry(is_exclusive=True), check)

    @contextmanager
    def _entered(self, entry: _Entry, check: Callable[[], None]) -> Iterator[None]:
        try:
            with self._changed:
                self._entries.append(entry)
                while self._must_wait(entry):
                    check()
                    self._changed.wait(POLL_SECONDS)
            yield
        finally:
            with self._changed:
                self._entries = [other for other in self._entries if other is not entry]
                self._changed.notify_all()

    def _must_wait(self, entry: _Entry) -> bool:
        earlier = self._entries[: self._entries.index(entry)]
        return any(entry.is_exclusive or other.is_exclusive for other in earlier)
