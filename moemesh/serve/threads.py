"""Runs blocking work off the event loop. Each kind of work has its own threads, so that none delays another."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from moemesh.engine.core import EngineCore
from moemesh.serve.refusals import QueueFull

REQUEST_THREADS = 64  # that tokenise and compile grammars; enough that a few slow requests hold up nobody
CONTROL_THREADS = 4
MAX_CHANGES = 256  # in hand at once


class Threads:
    """Each method calls `function(*arguments)` on another thread. Await it for the result."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._loop = asyncio.get_running_loop()
        self._request_pool = ThreadPoolExecutor(REQUEST_THREADS, "moemesh-request")
        self._control_pool = ThreadPoolExecutor(CONTROL_THREADS, "moemesh-control")
        self._changes_in_hand = 0

    def run[*Ts, T](self, function: Callable[[*Ts], T], *arguments: *Ts) -> asyncio.Future[T]:
        """Runs a request's own work that may take long, such as tokenising."""
        return self._loop.run_in_executor(self._request_pool, function, *arguments)

    def control[*Ts, T](self, function: Callable[[*Ts], T], *arguments: *Ts) -> asyncio.Future[T]:
        """Runs a call that waits only for the step in hand, such as a pause."""
        return self._loop.run_in_executor(self._control_pool, function, *arguments)

    async def change[*Ts, T](self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Runs a change to the model, which may wait long, on its own thread. It is dropped if its client leaves."""
        if self._changes_in_hand >= MAX_CHANGES:
            raise QueueFull(f"{MAX_CHANGES} changes to the model are waiting already; try again later")
        has_left = threading.Event()
        outcome: Future[T] = Future()

        def apply() -> None:
            self._core.drop_changes_when(has_left)
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function(*arguments))
                except BaseException as error:
                    outcome.set_exception(error)

        self._changes_in_hand += 1
        try:
            threading.Thread(target=apply, name="moemesh-change", daemon=True).start()
            return await asyncio.wrap_future(outcome)
        finally:
            has_left.set()
            self._changes_in_hand -= 1

    def close(self) -> None:
        """Drops the work that has not begun, and does not wait for the rest."""
        self._request_pool.shutdown(wait=False, cancel_futures=True)
        self._control_pool.shutdown(wait=False, cancel_futures=True)
