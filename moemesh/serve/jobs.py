"""The requests that a server has in hand: their places in its queue, and the output that waits for their clients."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moemesh.engine.loop.worker import Worker
from moemesh.engine.requests.request import Generation, is_last
from moemesh.engine.results import Completion
from moemesh.errors import LimitError
from moemesh.serve.metrics import Metrics
from moemesh.serve.refusals import QueueFull

STALL_SECONDS = 3.0  # a client that takes nothing for this long has stopped reading
WATCH_SECONDS = 0.5
# What such clients may leave in memory. Each alternative among the log-probabilities counts as one more token.
MAX_UNREAD_TOKENS = 2**19  # each of them
MAX_STALLED_TOKENS = 2**23  # all together, with their prompts
EVENTS_PER_TURN = 16  # after which a job with a backlog lets the event loop serve others


class Job:
    """One client's requests. Iterating over it gives their events."""

    def __init__(self, request_id: str, size: int, places: int) -> None:
        self.request_id = request_id
        self.size = size
        self.places = places  # in the queue: one for each sequence that has not ended
        self.requests: Sequence[Any] = ()
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.task = asyncio.current_task()  # which writes to the client
        self.arrival = time.monotonic()
        self.untimed = set(range(size))  # sequences whose first token the metrics have yet to hear of
        self.scored_tokens = 0  # of its prompts, whose log-probabilities wait with its output
        self.on_cut_off: Callable[[], None] = lambda: None  # frees those
        self.is_aborted = False
        self.has_failed = False

    async def __aiter__(self) -> AsyncIterator[Any]:
        unfinished = self.size
        while unfinished:
            if self.events.qsize() % EVENTS_PER_TURN == EVENTS_PER_TURN - 1:
                await asyncio.sleep(0)
            event = await self.events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= is_last(event)
            yield event

    async def completions(self) -> list[Completion]:
        whole = {delta.index: delta.completion async for delta in self}
        return [whole[index] for index in range(len(whole))]

    @property
    def unread_tokens(self) -> int:
        return self.events.qsize() * self._token_cost

    @property
    def held_tokens(self) -> int:
        prompts = sum(request.prompt_length for request in self.requests)
        generated = sum(len(request.tokens) for request in self.requests) - prompts
        return prompts + (generated + self.scored_tokens) * self._token_cost

    @property
    def _token_cost(self) -> int:
        return 1 + (self.requests[0].options.logprobs or 0) if self.requests else 0


class Jobs:
    """A sequence gives up its place as it ends, whether or not its client has read it.

    The output of a client that has stopped reading waits for it, until it grows too large or others need the places.
    """

    def __init__(self, max_queue: int, metrics: Metrics, worker: Worker) -> None:
        self._max_queue = max_queue
        self._metrics = metrics
        self._worker = worker
        self._by_id: dict[str, set[Job]] = defaultdict(set)
        self._places = 0
        self._writing_since: dict[asyncio.Task[Any] | None, float] = {}
        self._watch = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._bound_unread_output)

    def all(self) -> list[Job]:
        return [job for jobs in self._by_id.values() for job in jobs]

    def named(self, request_id: str) -> set[Job]:
        return self._by_id.get(request_id, set()) if request_id else set()

    @contextmanager
    def open(self, request_id: str, size: int, *, takes_places: bool = True) -> Iterator[Job]:
        """However the block ends, the job's requests leave the engine."""
        places = size if takes_places else 0
        self._make_room(places)
        job = Job(request_id, size, places)
        self._places += places
        self._by_id[request_id].add(job)
        try:
            yield job
        finally:
            self._withdraw(job)
            self._by_id[request_id].remove(job)
            if not self._by_id[request_id]:
                del self._by_id[request_id]

    def deliver(self, job: Job, event: Any) -> None:
        if job.has_failed:
            return
        job.events.put_nowait(event)
        if isinstance(event, Exception):
            job.has_failed = True
            self._withdraw(job)
            return
        if event.index in job.untimed:
            self._time_first_token(job, event.index)
        if is_last(event):
            self._free(job, min(job.places, 1))
            if isinstance(job.requests[event.index], Generation):
                self._metrics.observe_end(job.requests[event.index])

    async def wait_for_client(self, write: Awaitable[None]) -> None:
        """Every write of a stream goes through this, in the task that opened its job."""
        task = asyncio.current_task()
        self._writing_since[task] = time.monotonic()
        try:
            await write
        finally:
            del self._writing_since[task]

    def close(self) -> None:
        self._watch.cancel()

    def check_size(self, size: int) -> None:
        limit = self._max_queue
        if size > limit:
            raise LimitError(f"the request has {size} sequences, and the queue holds {limit}; send fewer at once")

    def _make_room(self, size: int) -> None:
        self.check_size(size)
        limit = self._max_queue
        if self._places + size <= limit:
            return
        stalled = sorted(self._stalled(), key=lambda job: job.places)
        if self._places - sum(job.places for job in stalled) + size > limit:
            raise QueueFull(f"the queue is full, with {self._places} of {limit} sequences; try again later")
        while self._places + size > limit:
            self._cut_off(stalled.pop(), "others needed its place in the queue")

    def _bound_unread_output(self) -> None:
        self._watch = asyncio.get_running_loop().call_later(WATCH_SECONDS, self._bound_unread_output)
        room = MAX_STALLED_TOKENS
        held = {job: job.held_tokens for job in self._stalled()}
        for job in sorted(held, key=held.__getitem__):
            if job.unread_tokens > MAX_UNREAD_TOKENS or held[job] > room:
                self._cut_off(job, "too much of its output was waiting")
            else:
                room -= held[job]

    def _stalled(self) -> list[Job]:
        limit = time.monotonic() - STALL_SECONDS
        tasks = {task for task, since in self._writing_since.items() if since < limit}
        return [job for job in self.all() if job.task in tasks and job.requests] if tasks else []

    def _cut_off(self, job: Job, reason: str) -> None:
        """Frees all that it holds. If its client reads on, the stream ends with the reason."""
        while not job.events.empty():
            job.events.get_nowait()
        job.has_failed = False
        self.deliver(job, LimitError(f"the stream was cut off, because the client had stopped reading and {reason}"))
        job.requests = ()
        job.on_cut_off()

    def _withdraw(self, job: Job) -> None:
        self._worker.cancel(job.requests)
        self._free(job, job.places)
        for index in list(job.untimed):
            self._time_first_token(job, index)

    def _free(self, job: Job, places: int) -> None:
        job.places -= places
        self._places -= places

    def _time_first_token(self, job: Job, index: int) -> None:
        job.untimed.remove(index)
        if index < len(job.requests) and isinstance(job.requests[index], Generation):
            self._metrics.observe_start(job.requests[index], job.arrival)
