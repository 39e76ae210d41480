"""The one request path under both protocols. All of it runs on the server's event loop."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from moemesh import checks
from moemesh.engine.engine import Engine
from moemesh.engine.intake import POOLINGS
from moemesh.engine.requests import Generation, Request, is_last
from moemesh.engine.results import Completion, Delta
from moemesh.errors import InputError, LimitError, brief
from moemesh.serve.metrics import Metrics
from moemesh.serve.refusals import Forbidden, NotFound, QueueFull, Unauthenticated, Unavailable
from moemesh.serve.settings import MAX_N, Settings, bears_key

THREADS = 64  # that tokenise and compile grammars; enough that a few slow requests hold up nobody


class Job:
    """One client's requests. Iterating over it gives their events; a slow reader only lets its own queue grow."""

    def __init__(self, request_id: str, size: int, metrics: Metrics) -> None:
        self.request_id, self.size, self._metrics, self._start = request_id, size, metrics, time.monotonic()
        self.requests: Sequence[Any] = ()
        self.events: asyncio.Queue[Any] = asyncio.Queue()
        self.is_aborted = False

    async def __aiter__(self) -> AsyncIterator[Any]:
        unfinished = len(self.requests)
        while unfinished:
            if isinstance(event := await self.events.get(), Exception):
                raise event
            unfinished -= is_last(event)
            yield event

    def receive(self, event: Any) -> None:
        if isinstance(event, Delta) and event.completion:
            self._metrics.observe(event.completion, self._start, self.requests[event.index].first_token_time)
        self.events.put_nowait(event)

    async def completions(self) -> list[Completion]:
        whole = {delta.index: delta.completion async for delta in self}
        return [whole[index] for index in range(len(whole))]


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.started = engine, settings, int(time.time())
        self.name = settings.served_model_name or engine._description.files.name
        self.metrics, self.is_draining = Metrics(engine), False
        self._loop, self._pool = asyncio.get_running_loop(), ThreadPoolExecutor(THREADS, "moemesh-request")
        self._jobs: dict[str, set[Job]] = defaultdict(set)
        self._sequences = 0
        self._mail: deque[tuple[Job, Any]] = deque()
        self._is_mail_announced = False

    @property
    def problem(self) -> str | None:
        """Why the server is not healthy."""
        return "the server is shutting down" if self.is_draining else self.engine._worker.problem

    def authenticate(self, authorization: str | None, *, is_admin: bool = False, is_from_page: bool = False) -> None:
        """Admin calls read the server's files. A web page can reach loopback too, so it counts as a stranger."""
        settings = self.settings
        if bears_key(authorization, settings.admin_key):
            return
        if settings.api_key and not bears_key(authorization, settings.api_key):
            raise Unauthenticated("this server needs its API key, as 'Authorization: Bearer KEY'")
        if is_admin and settings.admin_key:
            raise Forbidden("this call needs the admin key, as 'Authorization: Bearer KEY'")
        if is_admin and (is_from_page or not settings.is_loopback):
            raise Forbidden("this call is off, except to programs on loopback, unless the server has an --admin-key")

    def adapter_for(self, model: Any) -> str | None:
        """A model's name is the served one, an adapter's, or both as "model:adapter"."""
        if model in (None, "", "default", self.name):
            return None
        if not isinstance(model, str) or (adapter := model.removeprefix(f"{self.name}:")) not in self.engine.adapters:
            raise NotFound(f"the model {brief(model)} is not served here; {self.name!r} is")
        return adapter

    async def administer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Changes wait for each other, so they get threads of their own. One goes on even if its client leaves."""
        return await asyncio.shield(asyncio.to_thread(function, *arguments))

    def run[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """For whatever may take long, or wait for the engine."""
        return self._loop.run_in_executor(self._pool, function, *arguments)

    @asynccontextmanager
    async def generate(
        self,
        inputs: Sequence[Any],
        options: Mapping[str, Any],
        *,
        is_chat: bool = False,
        is_streamed: bool = False,
        may_think: bool = False,
        request_id: str = "",
    ) -> AsyncIterator[Job]:
        """A job whose events are `Delta`s. `inputs` are prompts or conversations."""
        n, intake = 1 if options.get("n") is None else options["n"], self.engine._intake
        if type(n) is int and n > MAX_N:
            raise LimitError(f"n may be {MAX_N} at most, not {brief(n)}")

        def build() -> list[Generation]:
            make = intake.replies if is_chat else partial(intake.continuations, may_think=may_think)
            for request in (requests := make(inputs, options)):
                request.is_streamed = is_streamed
            return requests

        async with self._job(build, len(inputs) * checks.integer("n", n, 1, MAX_N), request_id) as job:
            yield job

    async def read(
        self, prompts: Sequence[Any], pooling: Any = None, adapter: Any = None, request_id: str = ""
    ) -> Sequence[Any]:
        """A finished `Reading` of each prompt."""
        pooling = None if pooling is None else checks.choice("pooling", pooling, POOLINGS)
        async with self._job(
            partial(self.engine._intake.readings, prompts, pooling, adapter), len(prompts), request_id
        ) as job:
            async for _ in job:
                pass
            return job.requests

    def abort(self, request_id: str) -> bool:
        jobs = self._jobs.get(request_id, set()) if request_id else set()
        for job in jobs:
            job.is_aborted = True
            self.engine._worker.cut_short(job.requests)
        return bool(jobs)

    async def drain(self) -> None:
        """Takes no more requests, and waits for those in hand. Any that outlast the limit get an error."""
        self.is_draining, deadline = True, time.monotonic() + self.settings.drain_seconds
        while self._jobs and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for job in (job for jobs in self._jobs.values() for job in jobs):
            job.receive(Unavailable("the server shut down before the request finished"))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    @asynccontextmanager
    async def _job(self, build: Callable[[], Sequence[Request]], size: int, request_id: str) -> AsyncIterator[Job]:
        """However the block ends, the requests leave the engine."""
        self._check_room(size)
        job, worker = Job(request_id, size, self.metrics), self.engine._worker
        self._jobs[request_id].add(job)
        self._sequences += size
        try:
            job.requests = await self.run(build)
            worker.submit(job.requests, partial(self._post, job))
            if job.is_aborted:
                worker.cut_short(job.requests)
            yield job
        finally:
            worker.cancel(job.requests)
            self._sequences -= size
            self._jobs[request_id].remove(job)
            if not self._jobs[request_id]:
                del self._jobs[request_id]

    def _check_room(self, size: int) -> None:
        limit = self.settings.max_queue
        if self.is_draining or self.engine._worker.has_stopped:
            raise Unavailable(self.problem)
        if not size:
            raise InputError("the request has no prompt")
        if size > limit:
            raise LimitError(f"the request has {size} sequences, and the queue holds {limit}; send fewer at once")
        if self._sequences + size > limit:
            raise QueueFull(f"the queue is full, with {self._sequences} of {limit} sequences; try again later")

    def _post(self, job: Job, event: Any) -> None:
        """Called on the engine's thread. All the events of a step share one wake-up of the loop."""
        self._mail.append((job, event))
        if not self._is_mail_announced:
            self._is_mail_announced = True
            with suppress(RuntimeError):  # the server has closed
                self._loop.call_soon_threadsafe(self._deliver_mail)

    def _deliver_mail(self) -> None:
        self._is_mail_announced = False
        while self._mail:
            job, event = self._mail.popleft()
            job.receive(event)
