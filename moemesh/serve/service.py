"""The one request path under both protocols. All of it runs on the server's event loop."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.engine.engine import Engine, WeightsChanged
from moemesh.engine.live.changes import caller_has_left
from moemesh.engine.requests.admission import POOLINGS
from moemesh.engine.requests.request import Generation, Request
from moemesh.engine.results import TokenLogprob
from moemesh.errors import InputError, LimitError, brief
from moemesh.serve.jobs import Job, Jobs
from moemesh.serve.metrics import Metrics
from moemesh.serve.refusals import Forbidden, NotFound, QueueFull, Unauthenticated, Unavailable
from moemesh.serve.settings import MAX_N, Settings, bears_key

THREADS = 64  # that tokenise and compile grammars; enough that a few slow requests hold up nobody
CONTROL_THREADS = 4
MAX_CHANGES = 256  # in hand at once

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self.started = int(time.time())
        self.name = settings.served_model_name or engine._description.files.name
        self.metrics = Metrics(engine)
        self.jobs = Jobs(settings.max_queue, self.metrics, engine._worker)
        self.is_draining = False
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(THREADS, "moemesh-request")
        self._controls = ThreadPoolExecutor(CONTROL_THREADS, "moemesh-control")
        self._changes = 0
        self._ignored_fields: set[str] = set()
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

    def note_ignored(self, field: str, value: object) -> None:
        """For a value that changes no answer. The log gets the first of each field."""
        if field not in self._ignored_fields:
            self._ignored_fields.add(field)
            logger.warning("A request's %s has %s, which has no effect here.", field, brief(value))

    async def administer[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """For a change to the model, which may wait long, so each has a thread. It is dropped if its client leaves."""
        if self._changes >= MAX_CHANGES:
            raise QueueFull(f"{MAX_CHANGES} changes to the model are waiting already; try again later")
        has_left = threading.Event()
        outcome: Future[T] = Future()

        def change() -> None:
            caller_has_left.set(has_left)
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function(*arguments))
                except BaseException as error:
                    outcome.set_exception(error)

        self._changes += 1
        try:
            threading.Thread(target=change, name="moemesh-change", daemon=True).start()
            return await asyncio.wrap_future(outcome)
        finally:
            has_left.set()
            self._changes -= 1

    def control[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """For what waits only for the step in hand, such as a pause. No request or change can delay it."""
        return self._loop.run_in_executor(self._controls, function, *arguments)

    def run[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """For a request's work that may take long."""
        return self._loop.run_in_executor(self._pool, function, *arguments)

    @asynccontextmanager
    async def generate(self, inputs: Sequence[Any], options: Mapping[str, Any], **how: Any) -> AsyncIterator[Job]:
        """A started job whose events are `Delta`s. The arguments are those of `admit_generations`."""
        async with self.admit_generations(inputs, options, **how) as job:
            self.start(job)
            yield job

    def admit_generations(
        self,
        inputs: Sequence[Any],
        options: Mapping[str, Any],
        *,
        is_chat: bool = False,
        is_streamed: bool = False,
        may_think: bool = False,
        request_id: str = "",
    ) -> AbstractAsyncContextManager[Job]:
        """`inputs` are prompts or conversations."""
        admission = self.engine._admission

        def build() -> list[Generation]:
            if is_chat:
                return admission.replies(inputs, options, is_streamed=is_streamed)
            return admission.continuations(inputs, options, is_streamed=is_streamed, may_think=may_think)

        return self.admit(build, self.count_sequences(inputs, options), request_id)

    @asynccontextmanager
    async def admit(
        self, build: Callable[[], Sequence[Request]], size: int, request_id: str = ""
    ) -> AsyncIterator[Job]:
        """A job that has its places in the queue and its checked requests, and has yet to `start`."""
        if self.is_draining or self.engine._worker.has_stopped:
            raise Unavailable(self.problem)
        if not size:
            raise InputError("the request has no prompt")
        with self.jobs.open(request_id, size) as job:
            job.requests = await self.run(build)
            yield job

    def start(self, job: Job) -> None:
        if job.has_failed:
            return
        self.engine._worker.submit(job.requests, partial(self._post, job))
        if job.is_aborted:
            self.engine._worker.cut_short(job.requests)

    def count_sequences(self, inputs: Sequence[Any], options: Mapping[str, Any]) -> int:
        n = 1 if options.get("n") is None else options["n"]
        if type(n) is int and n > MAX_N:
            raise LimitError(f"n may be {MAX_N} at most, not {brief(n)}")
        return len(inputs) * checks.integer("n", n, 1, MAX_N)

    async def read(
        self, prompts: Sequence[Any], pooling: Any = None, adapter: Any = None, request_id: str = ""
    ) -> Sequence[Any]:
        """A finished `PoolingRequest` of each prompt."""
        pooling = None if pooling is None else checks.choice("pooling", pooling, POOLINGS)
        build = partial(self.engine._admission.readings, prompts, pooling, adapter)
        async with self.admit(build, len(prompts), request_id) as job:
            await self._finish(job)
            return job.requests

    async def score(
        self, prompts: Sequence[list[int]], top: int, adapter: str | None
    ) -> list[tuple[list[TokenLogprob], int]]:
        """For an admitted job: the scores of each prompt's tokens but the first, and the weights' version."""
        scored: list[tuple[list[TokenLogprob], int]] = []
        while rest := prompts[len(scored) :]:
            with self.jobs.open("", len(rest), takes_places=False) as job, suppress(WeightsChanged):
                job.requests = await self.run(self.engine._admission.readings, rest, None, adapter)
                await self._finish(job)
                for reading in job.requests:
                    scored.append((await self.run(self.engine._score, reading, top), reading.weight_version))
        return scored

    async def route(self, prompts: Sequence[list[int]], adapter: str | None) -> list[np.ndarray]:
        """For an admitted job: the experts of each prompt's tokens."""
        options = {"max_tokens": 1, "return_experts": True, "adapter": adapter}
        with self.jobs.open("", len(prompts), takes_places=False) as job:
            job.requests = await self.run(self.engine._admission.continuations, prompts, options)
            self.start(job)
            return [completion.experts for completion in await job.completions()]

    def abort(self, request_id: str) -> bool:
        jobs = self.jobs.named(request_id)
        for job in jobs:
            job.is_aborted = True
            self.engine._worker.cut_short(job.requests)
        return bool(jobs)

    async def drain(self) -> None:
        """Takes no more requests, and waits for those in hand. Any that outlast the limit get an error."""
        self.is_draining = True
        deadline = time.monotonic() + self.settings.drain_seconds
        while self.jobs.all() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for job in self.jobs.all():
            self.jobs.deliver(job, Unavailable("the server shut down before the request finished"))

    def close(self) -> None:
        self.jobs.close()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._controls.shutdown(wait=False, cancel_futures=True)

    async def _finish(self, job: Job) -> None:
        self.start(job)
        async for _ in job:
            pass

    def _post(self, job: Job, event: Any) -> None:
        """Called on the engine's thread. All the events of a step share one wake-up of the loop."""
        self._mail.append((job, event))
        if not self._is_mail_announced:
            self._is_mail_announced = True
            with suppress(RuntimeError):  # the server has closed
                self._loop.call_soon_threadsafe(self._deliver_mail)

    def _deliver_mail(self) -> None:
        self._is_mail_announced = False
        for _ in range(len(self._mail)):  # any later mail has a wake-up of its own
            self.jobs.deliver(*self._mail.popleft())
