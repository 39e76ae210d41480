"""The engine's own thread, which alone touches the scheduler and launches work on the devices.

Callers only post messages to it. So any number of threads can share an engine, and Ctrl-C, which Python raises
in the main thread, can never land in the middle of a step.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from moemesh.engine.hosts.orders import UnloadAdapter
from moemesh.engine.live.changes import ChangeQueue, PendingChange
from moemesh.engine.live.offload import OFFLOADED
from moemesh.engine.loop.expert_load import ExpertLoad
from moemesh.engine.loop.failures import emit_error, engine_error, fail_request
from moemesh.engine.loop.grammar_masks import GrammarMasks
from moemesh.engine.loop.mailbox import CLOSED, Mailbox, Message
from moemesh.engine.loop.model_runner import ModelRunner
from moemesh.engine.loop.output_processor import OutputProcessor
from moemesh.engine.loop.pause import Hold, PauseMode, PauseState, Resource
from moemesh.engine.loop.sleep_gate import SleepGate
from moemesh.engine.loop.step_loop import StepLoop
from moemesh.engine.requests.request import Emit, Request
from moemesh.engine.scheduling.host_cache import HostCache
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.errors import AsleepError, InputError, MoemeshError, brief, one_line

ASLEEP = "the engine is asleep, and takes no requests until it is woken"

logger = logging.getLogger(__name__)


class Worker:
    """Starts the engine's thread, which takes turns at running the messages that have come and one step.

    Any thread may call the public methods. The parts that it holds belong to the engine's thread; use `call` to
    change them, or to read figures that must agree with each other.
    """

    def __init__(self, runner: ModelRunner, scheduler: Scheduler[Request], expert_load: ExpertLoad) -> None:
        self._mailbox = Mailbox()
        self._masks = GrammarMasks(scheduler, self._mailbox)
        self._listeners: dict[Request, Callable[[MoemeshError], None]] = {}  # of all requests, even in the mailbox
        self._commits: deque[Message] = deque()  # those that are due before the next step

        self.runner = runner
        self.weights = runner.weights
        self.scheduler = scheduler
        self.posted: set[Request] = set()  # those that are still in the mailbox
        self.expert_load = expert_load
        self.changes = ChangeQueue(self.weights, self.check_running)
        self.sleep_gate = SleepGate()
        self.weight_labels: dict[int, str] = {}  # what callers have named versions of the weights
        self.pause_state = PauseState()
        self.outputs = OutputProcessor(scheduler, self._masks)
        self.loop = StepLoop(scheduler, runner, self.outputs, self.pause_state, expert_load)
        self.busy_seconds = 0.0  # spent in steps, without compiling
        store = runner.host_store
        if store is not None:
            scheduler.host_cache = HostCache(store.sizes, scheduler.rows, store.groups, store.is_done)
            runner.cluster.on_copied = partial(self._mailbox.post_unchecked, lambda: None)  # which wakes the thread

        self._thread = threading.Thread(target=self._run, name="moemesh-engine", daemon=True)
        self._thread.start()

    # What other threads call

    @property
    def has_stopped(self) -> bool:
        return self._mailbox.stop_reason is not None

    @property
    def problem(self) -> str | None:
        """Why the engine has stopped, or why its latest step failed."""
        return self._mailbox.stop_reason or self.loop.error

    @property
    def fatal_problem(self) -> str | None:
        """Why only a new engine would help: this one has stopped, or its steps hang or keep failing."""
        return self._mailbox.stop_reason or self.loop.watchdog.fault

    def check_running(self) -> None:
        self._mailbox.check_running()

    def check_takes_requests(self) -> None:
        self.check_running()
        if self.pause_state.refuses_requests:
            raise AsleepError(ASLEEP)

    def check_has_weights(self) -> None:
        """Raises if the weights are asleep. The answer holds on the engine's thread, or under `changes.lock`."""
        self.check_running()
        if "weights" in self.pause_state.asleep:
            raise AsleepError(OFFLOADED)

    def submit[Output](self, requests: Sequence[Request[Output]], emit: Emit[Output]) -> None:
        """Queues requests. They reach the scheduler together, so the same call always makes the same batches."""
        self.check_takes_requests()
        for request in requests:
            request.emit = emit
            self._listeners[request] = emit
        self.posted.update(requests)
        self._mailbox.post(partial(self._add, requests))

    def abort(self, requests: Sequence[Request]) -> None:
        """Ends the requests early. Each emits what it has so far."""
        self._mailbox.post(partial(self.outputs.abort, requests))

    def abort_all(self) -> None:
        """Ends every unfinished request early, and returns once each has emitted what it has."""
        self.call(lambda: self.outputs.abort(self.scheduler.sequences))

    def cancel(self, requests: Sequence[Request]) -> None:
        """Drops the requests without a word, for when nobody listens any more. Every `submit` ends with this."""
        for request in requests:
            self._listeners.pop(request, None)
            self.posted.discard(request)
        self._mailbox.post_unchecked(partial(self._remove, requests))

    def pause(self, mode: PauseMode | None) -> None:
        """Stops the steps, and returns once none is in flight. None ends the pause."""
        self.call(partial(self._pause, mode))

    def call[T](self, function: Callable[[], T]) -> T:
        """Runs a function on the engine's thread between two steps, and waits for its result."""
        with self._mailbox.awaiting(function) as call:
            self._mailbox.post(call.run)
            return call.future.result()

    def commit[T](self, apply: Callable[[], T]) -> T:
        """As `call`, for what changes the weights. A step runs between any two. The caller holds `changes.lock`."""
        with self._mailbox.awaiting(apply) as call:
            try:
                self._mailbox.post(partial(self._commits.append, call.run))
                return call.future.result()
            finally:
                # After Ctrl-C it may be under way, and the caller must keep the lock until it is over.
                if not call.future.cancel():
                    call.future.exception()

    @contextmanager
    def holding(self, pending: PendingChange) -> Iterator[threading.Event]:
        """Keeps the requests that a change affects from starting. The event is set once none of them runs."""
        hold = Hold(pending.affects, has_patience_limit=pending.adapter is not None)
        try:
            self._mailbox.post(partial(self._begin_hold, hold, pending))
            yield hold.is_drained
        finally:
            self._mailbox.post_unchecked(partial(self.pause_state.remove, hold))

    @contextmanager
    def draining(self, mode: PauseMode | None = None, *, aborts: bool = False) -> Iterator[threading.Event]:
        """Keeps new requests from starting. The event is set once those in hand are over.

        In a pause, which `mode` begins, those that have not started stay in the queue.
        """
        hold = Hold(lambda request: True)
        try:
            self._mailbox.post(partial(self._begin_drain, hold, mode, aborts))
            yield hold.is_drained
        finally:
            self._mailbox.post_unchecked(partial(self.pause_state.remove, hold))

    def close(self) -> None:
        """Fails the unfinished requests, and waits for the thread to free the devices."""
        self._mailbox.close()
        is_own_thread = threading.current_thread() is self._thread  # the garbage collector can call from there
        if not is_own_thread and self._mailbox.failure is None:
            self._thread.join()

    def stop_with_error(self, reason: str, cause: BaseException | None = None) -> None:
        """Stops the engine and tells every caller. It needs no help from the engine's thread, which may be stuck."""
        failure = f"the engine has stopped, because {reason}"
        self._mailbox.set_failure(failure)
        for emit in self._listeners.copy().values():  # and not the scheduler's, which may be what broke
            emit_error(emit, engine_error(failure, cause))
        self._mailbox.fail_calls(failure, cause)

    # What the engine's thread runs

    def mark_asleep(self, asleep: frozenset[Resource]) -> None:
        """Notes what sleeps from now on. If anything does, no request may have started."""
        self.pause_state.asleep = asleep
        self._refuse_if_asleep()

    def _run(self) -> None:
        try:
            self._run_until_closed()
        except BaseException as error:
            self.stop_with_error(f"its thread failed: {one_line(error)}", error)
            logger.critical("error: %s", self._mailbox.failure, exc_info=error)
            if not self.runner.cluster.is_alone:
                self.runner.cluster.fail(error)  # which ends every process
                return
        self.loop.after_step = lambda: None  # the rebalancer's hook refers back to this worker
        self._masks.close()
        self.runner.close()

    def _run_until_closed(self) -> None:
        is_busy = False
        while self._mailbox.run_messages(wait=not is_busy):
            self.pause_state.announce_drained()
            self._apply_commits()
            start = self.loop.watchdog.clock()
            is_busy = self.loop.step()
            self.busy_seconds += max(self.loop.watchdog.clock() - start, 0)

        self.loop.fail_all("the engine was closed before the request finished")
        self._commits.clear()
        self._mailbox.fail_calls(CLOSED)

    def _add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.scheduler.add(request)
            self.posted.discard(request)
            self._bind_to_weights(request)
        self._refuse_if_asleep()

    def _refuse_if_asleep(self) -> None:
        if self.pause_state.refuses_requests:
            for request in self.scheduler.sequences:
                fail_request(self.scheduler, request, AsleepError(ASLEEP))

    def _remove(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.scheduler.remove(request)

    def _pause(self, mode: PauseMode | None) -> None:
        self.pause_state.is_paused = mode is not None
        self.loop.finish_step_in_flight()
        if mode == "abort":
            self.outputs.abort(self.scheduler.sequences)
        elif mode == "retract":
            for request in reversed(self.scheduler.running):
                self.scheduler.preempt(request)
        self._refuse_if_asleep()

    def _begin_drain(self, hold: Hold, mode: PauseMode | None, aborts: bool) -> None:
        if mode is not None:
            self._pause(mode)
        if aborts:
            self.outputs.abort(self.scheduler.sequences)
        self.pause_state.add(hold, self.scheduler.sequences, lets_waiting_finish=not self.pause_state.is_paused)

    def _begin_hold(self, hold: Hold, pending: PendingChange) -> None:
        if pending.aborts:
            self.outputs.abort(self.scheduler.sequences)
        # A request that has not started could not run once its adapter is gone. In a sleep it cannot run before.
        lets_waiting_finish = isinstance(pending.change, UnloadAdapter) and not self.pause_state.asleep
        self.pause_state.add(hold, self.scheduler.sequences, lets_waiting_finish=lets_waiting_finish)

    def _apply_commits(self) -> None:
        """Runs the commits that are due, and brings the prefix cache and the requests up to date with each."""
        while self._commits:
            old_version = self.weights.version
            old_adapters = self.weights.adapter_pool
            commit = self._commits.popleft()
            commit()

            has_new_weights = self.weights.version != old_version
            if has_new_weights:
                self.scheduler.flush_prefixes()
            if has_new_weights or self.weights.adapter_pool is not old_adapters:
                for request in self.scheduler.sequences:
                    self._bind_to_weights(request)

    def _bind_to_weights(self, request: Request) -> None:
        """Tells a request which weights and adapter it runs on, or fails it if its adapter is gone."""
        request.weight_version = self.weights.version
        name = request.options.adapter
        if name is None:
            return

        pool = self.weights.adapter_pool
        if name not in pool.adapters:
            fail_request(self.scheduler, request, InputError(f"the adapter {brief(name)} is not loaded"))
            return
        request.rank_range = pool.ranges[name]
        request.adapter_version = pool.adapters[name].version
        if request.cache_namespace is not None:
            request.cache_namespace = (pool.adapters[name].identity, request.options.cache_salt)
