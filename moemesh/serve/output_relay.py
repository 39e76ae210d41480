"""Carries the requests' outputs from the engine's thread to the server's event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from moemesh.engine.views import Output
from moemesh.serve.jobs import AnyJob, Jobs


class OutputRelay:
    """Takes outputs on the engine's thread, and gives them to their jobs on the event loop.

    Waking the loop is costly, so all the outputs of a step share one wake-up.
    """

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._loop = asyncio.get_running_loop()
        self._outputs: deque[tuple[AnyJob, Output | Exception]] = deque()
        self._is_wake_up_due = False

    def post(self, job: AnyJob, output: Output | Exception) -> None:
        """The engine's thread calls this."""
        self._outputs.append((job, output))
        if not self._is_wake_up_due:
            self._is_wake_up_due = True
            with suppress(RuntimeError):  # the server has closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_wake_up_due = False
        for _ in range(len(self._outputs)):  # any later output has a wake-up of its own
            job, output = self._outputs.popleft()
            self._jobs.deliver(job, output)
