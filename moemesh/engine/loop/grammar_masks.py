"""Works out what each request's grammar allows next, without letting a slow one delay the others."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from moemesh.engine.requests.request import Generation

SLOW_SECONDS = 0.02
PROBATION = 16  # quick masks in a row, after which a slow request rejoins the others


class GrammarMasks:
    """A mask is usually made on the engine's thread, while the devices run the forward pass that needs it.

    Once one has been slow, that request's masks are made on other threads, and it sits out the steps meanwhile.
    """

    def __init__(
        self, post: Callable[[Callable[[], None]], None], fail: Callable[[Generation, BaseException], None]
    ) -> None:
        """`post` runs a function on the engine's thread."""
        self._post = post
        self._fail = fail
        self._pool = ThreadPoolExecutor(32, thread_name_prefix="moemesh-grammar")

    def update(self, request: Generation) -> None:
        if not request.masks_to_watch:
            self._take(request, lambda: _timed_update(request))
            return

        def resume(future: Future[float]) -> None:
            self._post(lambda: self._take(request, future.result))

        request.is_held = True
        self._pool.submit(_timed_update, request).add_done_callback(resume)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _take(self, request: Generation, seconds: Callable[[], float]) -> None:
        try:
            request.masks_to_watch = PROBATION if seconds() > SLOW_SECONDS else max(request.masks_to_watch - 1, 0)
        except BaseException as error:
            self._fail(request, error)
        request.is_held = False
        request.runs_ahead = not request.masks_to_watch


def _timed_update(request: Generation) -> float:
    assert request.constraint is not None
    start = time.thread_time()
    request.constraint.update()
    return time.thread_time() - start
