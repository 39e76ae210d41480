"""Holds requests back: during a pause, or for a change that no request may see half of."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from moemesh.engine.requests import Request


@dataclass
class Change:
    """It is applied once the requests that it affects and that have started are over. No others of those start."""

    apply: Callable[[], Any]
    affects: Callable[[Request], bool]
    lets_waiting_finish: bool = False
    done: Future[Any] = field(default_factory=Future)
    must_finish: set[Request] = field(default_factory=set)


class Gate:
    def __init__(self) -> None:
        self.is_paused = False
        self.change: Change | None = None

    @property
    def is_shut(self) -> bool:
        """A change goes ahead even in a pause, so the requests that it waits for must run."""
        return self.is_paused and not (self.change and self.change.must_finish)

    def close_for(self, change: Change, requests: list[Request]) -> None:
        started = (r for r in requests if change.lets_waiting_finish or r.reused is not None)
        self.change, change.must_finish = change, set(filter(change.affects, started))

    def lets_start(self, request: Request) -> bool:
        return self.change is None or request in self.change.must_finish or not self.change.affects(request)

    def take_due(self, is_unfinished: Callable[[Request], bool]) -> Change | None:
        """The change, if nothing is left to wait for or its caller has given up."""
        change = self.change
        if change is None or (not change.done.cancelled() and any(map(is_unfinished, change.must_finish))):
            return None
        self.change = None
        return change if change.done.set_running_or_notify_cancel() else None
