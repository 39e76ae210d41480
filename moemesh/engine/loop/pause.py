"""Holds requests back: during a pause, or for a change that no request may see half of."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from moemesh.engine.requests.request import Request

PATIENCE_SECONDS = 10.0


@dataclass(eq=False)
class Hold:
    """Keeps the requests that it affects from starting, but for those that must finish before its change.

    If it `relents`, a request that has waited `PATIENCE_SECONDS` joins those. That ends with the last of the requests
    that it first found, so the change still gets its turn.
    """

    affects: Callable[[Request], bool]
    relents: bool = False
    must_finish: set[Request] = field(default_factory=set)
    found: list[Request] = field(default_factory=list)
    held_since: dict[Request, float] = field(default_factory=dict)
    is_drained: threading.Event = field(default_factory=threading.Event)

    def keeps_waiting(self, request: Request) -> bool:
        if not self.affects(request):
            return False
        if not self.relents:
            return True
        now = time.monotonic()
        if now - self.held_since.setdefault(request, now) < PATIENCE_SECONDS:
            return True
        if all(other.is_over for other in self.found):
            return True
        self.must_finish.add(request)
        return False


class PauseState:
    """Only the engine's thread uses it."""

    def __init__(self) -> None:
        self.is_paused = False
        self._holds: list[Hold] = []

    @property
    def is_shut(self) -> bool:
        """A change goes ahead even in a pause, so the requests that it waits for must run."""
        return self.is_paused and not any(hold.must_finish for hold in self._holds)

    def add(self, hold: Hold, requests: list[Request], *, lets_waiting_finish: bool) -> None:
        affected = filter(hold.affects, requests)
        hold.found = [request for request in affected if lets_waiting_finish or request.reused is not None]
        hold.must_finish = set(hold.found)
        self._holds.append(hold)

    def remove(self, hold: Hold) -> None:
        if hold in self._holds:
            self._holds.remove(hold)

    def lets_start(self, request: Request) -> bool:
        is_free = not self.is_paused
        for hold in self._holds:
            if request in hold.must_finish:
                return True
            is_free = is_free and not hold.keeps_waiting(request)
        return is_free

    def announce_drained(self) -> None:
        for hold in self._holds:
            if all(request.is_over for request in hold.must_finish):
                hold.must_finish.clear()
                hold.found.clear()
                hold.is_drained.set()
