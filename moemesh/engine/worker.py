"""The engine's own thread, which alone touches the scheduler and launches work on the devices.

Callers only post messages to it. So any number of threads can share an engine, and Ctrl-C, which Python raises
in the main thread, can never land in the middle of a step.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from moemesh.engine.gate import Change, Gate
from moemesh.engine.ledger import Ledger
from moemesh.engine.masks import Masks
from moemesh.engine.requests import Emit, Request
from moemesh.engine.runner import Launched, Runner
from moemesh.engine.scheduler import Scheduler
from moemesh.errors import InputError, MoemeshError, brief
from moemesh.kernels.sampling import NO_TOKEN

CLOSED = "the engine is closed; load the model again"


class Worker:
    def __init__(self, runner: Runner, scheduler: Scheduler[Request], ledger: Ledger) -> None:
        self.runner, self.scheduler, self.ledger, self.weights = runner, scheduler, ledger, runner.weights
        self.steps = self.prompt_tokens = self.generated_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.busy_seconds = 0.0
        self.failure: str | None = None  # why the engine cannot go on
        self.changing = threading.RLock()  # held through each change to the weights, so that there is one at a time
        self.after_step: Callable[[], None] = lambda: None
        self.gate = Gate()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._posting = threading.RLock()  # nothing may follow the None that stops the thread
        self._is_closed = False
        self._step_error: str | None = None
        self._listeners: dict[Request, Emit] = {}  # of all requests, wherever they are
        self._in_flight: Launched | None = None
        self._is_stalled = True  # nothing can run until a message comes
        self._masks = Masks(self._inbox.put, self._fail)
        self._thread = threading.Thread(target=self._run, name="moemesh-engine", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._is_closed or self.failure is not None

    @property
    def problem(self) -> str | None:
        """Why it has stopped, or why its latest step failed."""
        return self.failure or (CLOSED if self._is_closed else self._step_error)

    def submit(self, requests: Sequence[Request], emit: Emit) -> None:
        """The requests arrive together, so the same call always makes the same batches."""

        def add() -> None:
            for request in requests:
                self.scheduler.add(request)
                self.prompt_tokens += request.prompt_length
                self._bind(request)

        for request in requests:
            request.emit = self._listeners[request] = emit
        self._post(add)

    def cut_short(self, requests: Sequence[Request]) -> None:
        """Ends the requests with what they have so far."""
        self._post(lambda: self._cut_short(requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """For when nobody listens any more."""

        def remove() -> None:
            for request in requests:
                self.scheduler.remove(request)

        for request in requests:
            self._listeners.pop(request, None)
        self._inbox.put(remove)

    def pause(self, mode: str | None) -> None:
        """None ends the pause."""

        def pause() -> None:
            self.gate.is_paused, (previous, self._in_flight) = mode is not None, (self._in_flight, None)
            if previous is not None:
                self._deliver(previous)
            if mode == "abort":
                self._cut_short(self.scheduler.sequences)
            for request in reversed(self.scheduler.running) if mode == "retract" else ():
                self.scheduler.preempt(request)

        self.call(pause)

    def call[T](self, function: Callable[[], T]) -> T:
        """Runs a function between two steps, and waits for its result."""
        future: Future[T] = Future()
        self._post(lambda: _resolve(future, function))
        return future.result()

    def change(self, apply: Callable[[], Any], affects: Any = None, *, lets_waiting_finish: bool = False) -> Any:
        """As `call`, for a `Change`. A step runs between any two of them. The caller holds `changing`."""
        change = Change(apply, affects or (lambda request: False), lets_waiting_finish)
        try:
            self._post(lambda: self.gate.close_for(change, self.scheduler.sequences))
            return change.done.result()
        finally:
            if change.done.cancel():  # after Ctrl-C
                self._inbox.put(lambda: None)
            else:
                change.done.exception()  # it may be under way, and the caller must not let go of the lock before

    def close(self) -> None:
        with self._posting:
            self._is_closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread and not self.failure:  # the collector can call from there
            self._thread.join()

    def abort(self, reason: str) -> None:
        """Fails every request from another thread, for when this one may be waiting on the devices for ever."""
        self.failure = f"the engine has stopped, because {reason}"
        for emit in list(self._listeners.values()):
            emit(MoemeshError(self.failure))

    def _post(self, message: Callable[[], None]) -> None:
        with self._posting:
            if self.has_stopped:
                raise MoemeshError(self.problem)
            self._inbox.put(message)

    def _run(self) -> None:
        while self._read_inbox():
            self._apply_change()
            start = time.perf_counter() - self.runner.compiler.seconds
            try:
                self._advance()
            except Exception as error:
                self._step_error, self._is_stalled = f"the engine's step failed: {error}", False
                self._fail_all(self._step_error, error)
                self.scheduler.flush_prefixes()
                self.runner.recover(error)
            self.busy_seconds += max(time.perf_counter() - self.runner.compiler.seconds - start, 0)
        self._fail_all("the engine was closed before the request finished")
        if change := self.gate.take_due(lambda request: False):
            change.done.set_exception(MoemeshError(CLOSED))
        self.after_step = lambda: None
        self._masks.close()
        self.runner.finish()

    def _read_inbox(self) -> bool:
        """Handles the messages that have come, waiting for one if nothing else can be done. False means stop."""
        while self._is_stalled or not self._inbox.empty():
            message, self._is_stalled = self._inbox.get(), False
            if message is None:
                return False
            message()
            del message  # it may refer to the engine, which must be collectable while this thread waits
        return True

    def _apply_change(self) -> None:
        if change := self.gate.take_due(self.scheduler.__contains__):
            bank, version = self.weights.bank, self.weights.version
            _resolve(change.done, change.apply)
            if self.weights.version != version:
                self.scheduler.flush_prefixes()
            if (self.weights.bank, self.weights.version) != (bank, version):
                for request in self.scheduler.sequences:
                    self._bind(request)

    def _bind(self, request: Request) -> None:
        """Tells a request which weights it runs on."""
        request.weight_version, bank = self.weights.version, self.weights.bank
        if (name := request.options.adapter) is None:
            return
        if name not in bank.adapters:
            self._fail(request, InputError(f"the adapter {brief(name)} is not loaded"))
            return
        request.rank_range = bank.ranges[name]
        request.cache_space = None if request.cache_space is None else bank.adapters[name].identity

    def _advance(self) -> None:
        """Launches a step, and only then reads the one before it, so the devices do not wait for the host."""
        step = []
        if not self.gate.is_shut:
            step = self.scheduler.schedule(self.gate.lets_start)
            self.runner.copy_seats([row.copies for row in self.scheduler.rows])
        has_work = any(work.tokens for work in step)
        previous, self._in_flight = self._in_flight, self.runner.launch(step) if has_work else None
        self._is_stalled = previous is None and self._in_flight is None
        if previous is not None:
            self._deliver(previous)
        if self._in_flight is not None:
            self.runner.sample(self._in_flight)

    def _deliver(self, launched: Launched) -> None:
        each_rows_tokens = launched.tokens  # waits for the step, and raises if it failed
        self.steps, self._step_error = self.steps + 1, None
        if launched.counts is not None:
            self.ledger.add(launched.counts, launched.placement)
        for row, tokens in enumerate(each_rows_tokens):
            self._deliver_row(launched, row, tokens)
        self.after_step()

    def _deliver_row(self, launched: Launched, row: int, tokens: list[int]) -> None:
        """Skips requests that finished, or were cancelled, after the launch."""
        work, scheduler = launched.step[row], self.scheduler
        end = len(work.decodes)
        for column, request in enumerate(work.decodes.sequences):
            if not request.is_over:
                self._take(request, tokens[column], launched, row, column)
        for column, chunk in enumerate(work.chunks, end):
            request, start, end = chunk.sequence, end, end + chunk.stop - chunk.start
            if request.is_over:
                continue
            if chunk.draft is not None:
                is_right = scheduler.confirm(chunk)
                self.drafted_tokens, self.accepted_tokens = self.drafted_tokens + 1, self.accepted_tokens + is_right
                if not is_right:
                    continue
            if request.reads_trace and request.read(chunk.start, launched, row, slice(start, end)):
                scheduler.remove(request)
            elif chunk.samples:
                self._take(request, tokens[column], launched, row, column)

    def _take(self, request: Any, token: int, launched: Launched, row: int, column: int) -> None:
        if token == NO_TOKEN:
            self._fail(request, MoemeshError("the model's logits hold NaN; its weights may be damaged"))
            return
        request.record(token)
        self.generated_tokens += 1
        if request.accept(token, launched, row, column):
            self.scheduler.remove(request)
        elif request.constraint is not None:
            self._masks.update(request)

    def _cut_short(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request in self.scheduler:
                request.abort()
                self.scheduler.remove(request)

    def _fail(self, request: Request, error: Exception) -> None:
        if request in self.scheduler:
            self.scheduler.remove(request)
            request.emit(error)

    def _fail_all(self, message: str, cause: Exception | None = None) -> None:
        self._in_flight = None
        for request in self.scheduler.sequences:
            error = MoemeshError(message)
            error.__cause__ = cause
            self._fail(request, error)


def _resolve(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
