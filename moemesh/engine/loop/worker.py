"""The engine's own thread, which alone touches the scheduler and launches work on the devices.

Callers only post messages to it. So any number of threads can share an engine, and Ctrl-C, which Python raises
in the main thread, can never land in the middle of a step.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from moemesh.engine.hosts.orders import LoadAdapter, UnloadAdapter
from moemesh.engine.live.changes import ChangeQueue, PendingChange
from moemesh.engine.loop.expert_load import ExpertLoad
from moemesh.engine.loop.grammar_masks import GrammarMasks
from moemesh.engine.loop.model_runner import Launched, ModelRunner
from moemesh.engine.loop.pause import Hold, PauseState
from moemesh.engine.requests.request import Emit, Request
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.errors import InputError, MoemeshError, brief, one_line
from moemesh.kernels.sampling import NO_TOKEN

CLOSED = "the engine is closed; load the model again"

logger = logging.getLogger(__name__)


class Worker:
    """A fault in a request's own code fails that request. One in a step fails all in hand. Any other stops it."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler[Request], expert_load: ExpertLoad) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.expert_load = expert_load
        self.weights = runner.weights
        self.steps = self.generated_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.busy_seconds = 0.0
        self.failure: str | None = None  # why the engine cannot go on
        self.changes = ChangeQueue(self.weights, self.check_running)
        self.changing = self.changes.lock  # whoever holds it sees no change to the weights but their own
        self.after_step: Callable[[], None] = lambda: None
        self.pause_state = PauseState()
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._posting = threading.RLock()  # nothing may follow the None that stops the thread
        self._is_closed = False
        self._step_error: str | None = None
        self._listeners: dict[Request, Emit] = {}  # of all requests, wherever they are
        self._calls: set[Future[Any]] = set()  # that callers wait for
        self._commits: list[Callable[[], None]] = []  # that are due before the next step
        self._in_flight: Launched | None = None
        self._is_stalled = True  # nothing can run until a message comes
        self._masks = GrammarMasks(self._inbox.put, self._blame)
        self._thread = threading.Thread(target=self._run, name="moemesh-engine", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._is_closed or self.failure is not None

    @property
    def problem(self) -> str | None:
        """Why it has stopped, or why its latest step failed."""
        return self.failure or (CLOSED if self._is_closed else self._step_error)

    def check_running(self) -> None:
        if self.has_stopped:
            raise MoemeshError(self.problem)

    def submit(self, requests: Sequence[Request], emit: Emit) -> None:
        """The requests arrive together, so the same call always makes the same batches."""

        def add() -> None:
            for request in requests:
                self.scheduler.add(request)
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
            self.pause_state.is_paused = mode is not None
            previous = self._in_flight
            self._in_flight = None
            if previous is not None:
                self._try_step(partial(self._deliver, previous))
            if mode == "abort":
                self._cut_short(self.scheduler.sequences)
            if mode == "retract":
                for request in reversed(self.scheduler.running):
                    self.scheduler.preempt(request)

        self.call(pause)

    def call[T](self, function: Callable[[], T]) -> T:
        """Runs a function between two steps, and waits for its result."""
        with self._awaited() as future:
            self._post(partial(_resolve, future, function))
            return future.result()

    def commit[T](self, apply: Callable[[], T]) -> T:
        """As `call`, for what changes the weights. A step runs between any two. The caller holds `changing`."""
        with self._awaited() as future:
            try:
                self._post(partial(self._commits.append, partial(_resolve, future, apply)))
                return future.result()
            finally:
                if not future.cancel():
                    future.exception()  # after Ctrl-C it may be under way, and the caller must keep the lock so long

    @contextmanager
    def holding(self, pending: PendingChange) -> Iterator[threading.Event]:
        """Keeps the requests that a change affects from starting. The event is set once none of them runs."""
        hold = Hold(pending.affects, relents=isinstance(pending.change, LoadAdapter | UnloadAdapter))

        def begin() -> None:
            if pending.aborts:
                self._cut_short(self.scheduler.sequences)
            unloads = isinstance(pending.change, UnloadAdapter)
            self.pause_state.add(hold, self.scheduler.sequences, lets_waiting_finish=unloads)

        try:
            self._post(begin)
            yield hold.is_drained
        finally:
            self._inbox.put(partial(self.pause_state.remove, hold))

    def close(self) -> None:
        with self._posting:
            self._is_closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread and not self.failure:  # the collector can call from there
            self._thread.join()

    def abort(self, reason: str, cause: BaseException | None = None) -> None:
        """Stops the engine, and tells every caller. Any thread may, since this one may wait on the devices for ever."""
        with self._posting:
            self.failure = f"the engine has stopped, because {reason}"
        for emit in self._listeners.copy().values():  # and not the scheduler's, which may be what broke
            _emit_error(emit, _error(self.failure, cause))
        self._fail_calls(self.failure, cause)

    @contextmanager
    def _awaited(self) -> Iterator[Future[Any]]:
        future: Future[Any] = Future()
        try:
            self._calls.add(future)
            yield future
        finally:
            self._calls.discard(future)

    def _fail_calls(self, message: str, cause: BaseException | None = None) -> None:
        for future in self._calls.copy():
            with suppress(InvalidStateError):
                future.set_exception(_error(message, cause))

    def _post(self, message: Callable[[], None]) -> None:
        with self._posting:
            self.check_running()
            self._inbox.put(message)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self.pause_state.announce_drained()
                self._apply_commits()
                start = time.perf_counter() - self.runner.compiler.seconds
                self._try_step(self._advance)
                self.busy_seconds += max(time.perf_counter() - self.runner.compiler.seconds - start, 0)
            self._fail_all("the engine was closed before the request finished")
            self._commits.clear()
            self._fail_calls(CLOSED)
        except BaseException as error:
            self.abort(f"its thread failed: {one_line(error)}", error)
            logger.critical("error: %s", self.failure, exc_info=error)
            if not self.runner.cluster.is_alone:
                self.runner.cluster.fail(error)  # which ends every process
                return
        self.after_step = lambda: None
        self._masks.close()
        self.runner.finish()

    def _read_inbox(self) -> bool:
        """Handles the messages that have come, waiting for one if nothing else can be done. False means stop.

        Later ones wait for the next turn, or a few busy callers could keep every step from running.
        """
        for _ in range(max(self._inbox.qsize(), self._is_stalled)):
            message = self._inbox.get()
            self._is_stalled = False
            if message is None:
                return False
            message()
            del message  # it may refer to the engine, which must be collectable while this thread waits
        return True

    def _apply_commits(self) -> None:
        while self._commits:
            adapter_pool = self.weights.adapter_pool
            version = self.weights.version
            self._commits.pop(0)()
            if self.weights.version != version:
                self.scheduler.flush_prefixes()
            if self.weights.version != version or self.weights.adapter_pool is not adapter_pool:
                for request in self.scheduler.sequences:
                    self._bind(request)

    def _bind(self, request: Request) -> None:
        """Tells a request which weights it runs on."""
        request.weight_version = self.weights.version
        adapter_pool = self.weights.adapter_pool
        if (name := request.options.adapter) is None:
            return
        if name not in adapter_pool.adapters:
            self._fail(request, InputError(f"the adapter {brief(name)} is not loaded"))
            return
        request.rank_range = adapter_pool.ranges[name]
        request.cache_space = None if request.cache_space is None else adapter_pool.adapters[name].identity

    def _try_step(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._step_error = f"the engine's step failed: {error}"
            self._is_stalled = False
            self._fail_all(self._step_error, error)
            self.scheduler.flush_prefixes()
            self.runner.recover(error)

    def _advance(self) -> None:
        """Launches a step, and only then reads the one before it, so the devices do not wait for the host."""
        step = []
        if not self.pause_state.is_shut:
            step = self.scheduler.schedule(self.pause_state.lets_start)
            self.runner.copy_request_slots([row.copies for row in self.scheduler.rows])
        has_work = any(work.tokens for work in step)
        previous = self._in_flight
        self._in_flight = self.runner.launch(step) if has_work else None
        self._is_stalled = previous is None and self._in_flight is None
        if previous is not None:
            self._deliver(previous)
        if self._in_flight is not None:
            self.runner.sample(self._in_flight)

    def _deliver(self, launched: Launched) -> None:
        each_rows_tokens = launched.tokens  # waits for the step, and raises if it failed
        self.steps = self.steps + 1
        self._step_error = None
        if launched.counts is not None:
            self.expert_load.add(launched.counts, launched.placement)
        for row, tokens in enumerate(each_rows_tokens):
            self._deliver_row(launched, row, tokens)
        self.after_step()

    def _deliver_row(self, launched: Launched, row: int, tokens: list[int]) -> None:
        """Skips requests that finished, or were cancelled, after the launch."""
        work = launched.step[row]
        for column, request in enumerate(work.decodes.sequences):
            if not request.is_over:
                self._take(request, tokens[column], launched, row, column)
        end = len(work.decodes)
        for column, chunk in enumerate(work.chunks, end):
            request = chunk.sequence
            start = end
            end += chunk.stop - chunk.start
            if request.is_over:
                continue
            if chunk.draft is not None:
                self.drafted_tokens += 1
                if not self.scheduler.confirm(chunk):
                    continue
                self.accepted_tokens += 1
            if request.reads_trace:
                self._read_trace(request, chunk.start, launched, row, slice(start, end))
            if chunk.samples and not request.is_over:
                self._take(request, tokens[column], launched, row, column)

    def _read_trace(self, request: Request, start: int, launched: Launched, row: int, own: slice) -> None:
        try:
            is_last = request.read(start, launched, row, own)
        except BaseException as error:
            self._blame(request, error)
            return
        if is_last:
            self.scheduler.remove(request)

    def _take(self, request: Any, token: int, launched: Launched, row: int, column: int) -> None:
        if token == NO_TOKEN:
            self._fail(request, MoemeshError("the model's logits hold NaN; its weights may be damaged"))
            return
        request.record(token)
        self.generated_tokens += 1
        try:
            is_last = request.accept(token, launched, row, column)
        except BaseException as error:
            self._blame(request, error)
            return
        if is_last:
            self.scheduler.remove(request)
        elif request.constraint is not None:
            self._masks.update(request)

    def _cut_short(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if request in self.scheduler:
                try:
                    request.abort()
                except BaseException as error:
                    self._blame(request, error)
                self.scheduler.remove(request)

    def _blame(self, request: Request, error: BaseException) -> None:
        """For whatever a request's own code raises. A panic in a grammar's Rust code is no `Exception`."""
        if isinstance(error, SystemExit | KeyboardInterrupt):
            raise error
        if not isinstance(error, MoemeshError):
            error = _error(f"the request failed with {type(error).__name__}: {one_line(error)}", error)
        self._fail(request, error)

    def _fail(self, request: Request, error: MoemeshError) -> None:
        if request in self.scheduler:
            self.scheduler.remove(request)
            _emit_error(request.emit, error)

    def _fail_all(self, message: str, cause: Exception | None = None) -> None:
        self._in_flight = None
        for request in self.scheduler.sequences:
            self._fail(request, _error(message, cause))


def _error(message: str, cause: BaseException | None) -> MoemeshError:
    error = MoemeshError(message)
    error.__cause__ = cause
    return error


def _emit_error(emit: Emit, error: MoemeshError) -> None:
    try:
        emit(error)
    except Exception:
        logger.exception("A request's caller could not be told that %s", error)


def _resolve(future: Future[Any], function: Callable[[], Any]) -> None:
    """Unless its caller has given up. `Worker.abort` may settle the future at any moment."""
    if future.done():
        return
    with suppress(InvalidStateError, RuntimeError):
        if future.set_running_or_notify_cancel():
            try:
                result = function()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(result)
