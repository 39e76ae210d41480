"""Works out what each request's grammar allows next, without letting a slow one delay the others."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile

from moemesh.engine.loop.failures import blame_request
from moemesh.engine.loop.mailbox import Mailbox
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.scheduler import Scheduler

SLOW_SECONDS = 0.02
PROBATION = 16  # quick masks in a row, after which a slow request rejoins the others
THREADS = 32


class GrammarMasks:
    """A mask is usually made on the engine's thread, while the devices run the forward pass that needs it.

    Once one has been slow, that request's masks are made on other threads, and it sits out the steps meanwhile.
    """

    def __init__(self, scheduler: Scheduler[Request], mailbox: Mailbox) -> None:
        self._scheduler = scheduler
        self._mailbox = mailbox
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="moemesh-grammar")

    def update(self, request: Request) -> None:
        """Makes the mask for a request's next token, or holds the request while another thread does."""
        if not request.masks_on_probation:
            self._finish_mask(request, partial(_make_mask, request))
            return

        def resume(future: Future[float]) -> None:
            self._mailbox.post_unchecked(partial(self._finish_mask, request, future.result))

        request.is_held = True
        self._pool.submit(_make_mask, request).add_done_callback(resume)

    def look_ahead(self, request: Request, guesses: list[int]) -> int:
        """Makes the mask that follows each of a run's guesses. Returns how many of the guesses may be kept.

        A run gets no more time than one slow mask, and none on probation.
        """
        constraint = request.constraint
        if constraint is None or not guesses:
            return len(guesses)
        if not request.may_guess:
            return 0

        deadline = time.thread_time() + SLOW_SECONDS
        try:
            count = constraint.look_ahead(takewhile(lambda _: time.thread_time() < deadline, guesses))
        except BaseException as error:
            blame_request(self._scheduler, request, error)
            return 0
        if time.thread_time() > deadline + SLOW_SECONDS:  # so one of the masks was slow
            request.masks_on_probation = PROBATION
            request.runs_ahead = False
        return count

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _finish_mask(self, request: Request, make_mask: Callable[[], float]) -> None:
        """Lets the request run on. `make_mask` returns the seconds that the mask took, or raises what it raised."""
        try:
            seconds = make_mask()
        except BaseException as error:
            blame_request(self._scheduler, request, error)
        else:
            if seconds > SLOW_SECONDS:
                request.masks_on_probation = PROBATION
            elif request.masks_on_probation:
                request.masks_on_probation -= 1
        request.is_held = False
        request.runs_ahead = not request.masks_on_probation
        if request.masks_on_probation:
            request.drafts = []


def _make_mask(request: Request) -> float:
    """Returns the seconds of CPU time that it took."""
    assert request.constraint is not None
    start = time.thread_time()
    request.constraint.update()
    return time.thread_time() - start
