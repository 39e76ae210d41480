"""The order of changes to a running model, and how their callers' threads wait."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.requests.request import Request
from moemesh.errors import MoemeshError

POLL_SECONDS = 0.05  # how soon a waiting change notices that its caller has left, or that the engine has stopped

# A server's client has no Ctrl-C. The server puts an event here, and sets it when the client leaves.
caller_has_left: ContextVar[threading.Event | None] = ContextVar("caller_has_left", default=None)


@dataclass(eq=False)
class Change:
    kind: Literal["weights", "adapter", "moves"]
    arguments: tuple[object, ...] = ()  # for `LiveWeights.stage`
    adapter: str | None = None  # the one that it loads, replaces or unloads
    unloads: bool = False  # the adapter's requests that have not started also finish first
    aborts: bool = False  # it ends the requests in hand, and does not wait for them
    has_left: threading.Event | None = field(default_factory=caller_has_left.get)
    has_turn: threading.Event = field(default_factory=threading.Event)

    def affects(self, request: Request) -> bool:
        return self.kind == "weights" or (self.kind == "adapter" and request.options.adapter == self.adapter)

    def must_follow(self, earlier: "Change") -> bool:
        return "weights" in (self.kind, earlier.kind) or (self.kind, self.adapter) == (earlier.kind, earlier.adapter)


class ChangeQueue:
    """Changes apply in the order of their calls, but none waits for a change to another adapter.

    Staging and committing need the lock; waiting for requests does not. One change is staged at a time, so one that
    is overtaken while it waits is staged again.
    """

    def __init__(self, weights: LiveWeights, check_running: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self._weights = weights
        self._check_running = check_running
        self._mutex = threading.Lock()  # for the two fields below
        self._queue: list[Change] = []
        self._staged: Change | None = None

    @contextmanager
    def queued(self, change: Change) -> Iterator[None]:
        try:
            with self._mutex:
                self._queue.append(change)
                self._give_turns()
            yield
        finally:
            with self._mutex:
                self._queue = [other for other in self._queue if other is not change]
                if self._staged is change:
                    self._discard()
                self._give_turns()

    @contextmanager
    def locked(self, change: Change) -> Iterator[None]:
        while not self.lock.acquire(timeout=POLL_SECONDS):
            self.check(change)
        try:
            self.check(change)
            yield
        finally:
            self.lock.release()

    def wait(self, change: Change, event: threading.Event) -> None:
        while not event.wait(POLL_SECONDS):
            self.check(change)

    def stage(self, change: Change) -> None:
        """Reads and checks it in every process, unless that is still in place."""
        with self.locked(change):
            with self._mutex:
                if self._staged is change:
                    return
                if self._staged is not None:
                    self._discard()
                self._staged = change
            try:
                self._weights.stage(change.kind, *change.arguments)
            except Exception:
                self._check_running()  # an engine that stops takes the model away under it
                raise

    def check(self, change: Change) -> None:
        """Raises if there is no point in going on."""
        self._check_running()
        if change.has_left is not None and change.has_left.is_set():
            raise MoemeshError("the caller left, so the change was not applied")

    def _discard(self) -> None:
        self._staged = None
        self._weights.discard()

    def _give_turns(self) -> None:
        for place, change in enumerate(self._queue):
            if not any(map(change.must_follow, self._queue[:place])):
                change.has_turn.set()
