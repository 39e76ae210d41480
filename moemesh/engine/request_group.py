"""The handle by which a caller starts and ends its requests."""

from collections.abc import Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue

from moemesh.engine.loop.worker import Worker
from moemesh.engine.requests.request import Request
from moemesh.engine.results import Delta
from moemesh.engine.views import Listener, Output, RequestView

INTERRUPT_POLL_SECONDS = 0.25


class RequestGroup[T: Output]:
    """The checked requests of one call, whose outputs have the type `T`. Nothing runs until `submit`."""

    def __init__(self, worker: Worker, requests: Sequence[Request]) -> None:
        self._worker = worker
        self._requests = requests

    @property
    def requests(self) -> Sequence[RequestView]:
        """The requests, in the order of their outputs' `index`."""
        return self._requests

    def submit(self, listener: Listener[T]) -> None:
        """Queues the requests, and returns at once.

        The listener gets each output, or the exception that failed a request. It is called on the engine's thread,
        so it must be quick.
        """
        self._worker.submit(self._requests, listener)

    def abort(self, indices: Iterable[int] | None = None) -> None:
        """Ends these requests, or all, early. The listener still gets what they have generated so far."""
        self._worker.abort(self._requests if indices is None else [self._requests[index] for index in indices])

    def cancel(self) -> None:
        """Drops the requests, for when nobody listens any more. It is safe at any time, and more than once."""
        self._worker.cancel(self._requests)


def run_blocking[T: Output](group: RequestGroup[T]) -> Iterator[T]:
    """Submits the requests and yields their outputs. However the iteration ends, they leave the engine."""
    outputs: SimpleQueue[T | Exception] = SimpleQueue()
    unfinished = len(group.requests)
    try:
        group.submit(outputs.put)
        while unfinished:
            try:  # it waits in short turns, because a Ctrl-C that comes just before a wait is only noticed after it
                output = outputs.get(timeout=INTERRUPT_POLL_SECONDS)
            except Empty:
                continue
            if type(output) is not Delta or output.completion is not None:  # it is its request's last
                if isinstance(output, Exception):
                    raise output
                unfinished -= 1
            yield output
    finally:
        group.cancel()
