"""One turn of the engine: schedule a step, launch it, and process the output of the step before."""

from collections.abc import Callable

import numpy as np

from moemesh.engine.live.loans import DONATED
from moemesh.engine.loop.depths import Depths
from moemesh.engine.loop.expert_load import ExpertLoad
from moemesh.engine.loop.failures import engine_error, fail_request
from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.loop.model_runner import ModelRunner
from moemesh.engine.loop.output_processor import OutputProcessor
from moemesh.engine.loop.pause import PauseState
from moemesh.engine.loop.prompt_scoring import score_prompts
from moemesh.engine.loop.watchdog import Watchdog
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.scheduler import Scheduler


class StepLoop:
    """Keeps one step in flight, so that the devices do not wait for the host. Only the engine's thread calls it."""

    def __init__(
        self,
        scheduler: Scheduler[Request],
        runner: ModelRunner,
        outputs: OutputProcessor,
        pause_state: PauseState,
        expert_load: ExpertLoad,
    ) -> None:
        self.steps = 0  # that have finished
        self.error: str | None = None  # why the latest step failed, if it did
        self.after_step: Callable[[], None] = lambda: None
        self.depths = Depths(scheduler, runner)
        self.watchdog = Watchdog(runner.compiler)
        self._scheduler = scheduler
        self._runner = runner
        self._outputs = outputs
        self._pause_state = pause_state
        self._expert_load = expert_load
        self._in_flight: LaunchedStep | None = None
        self._step_start = 0.0  # by the watchdog's clock: when the devices could start the oldest step in flight

    def step(self) -> bool:
        """Runs one turn. Returns False if there was nothing to do, which only a message can change."""
        previous = self._in_flight
        try:
            with self.watchdog:
                if previous is None:
                    self._step_start = self.watchdog.clock()
                self._in_flight = self._launch_next()
                if previous is not None:
                    self._process(previous)  # while the new forward pass runs
                if self._in_flight is not None:
                    self._sample(self._in_flight)  # last, since a grammar's mask depends on the previous token
        except Exception as error:
            self._recover(error)
            return True
        return previous is not None or self._in_flight is not None

    def finish_step_in_flight(self) -> None:
        """Waits for the step in flight and processes it, without launching another."""
        launched = self._in_flight
        self._in_flight = None
        if launched is None:
            return
        try:
            with self.watchdog:
                self._process(launched)
        except Exception as error:
            self._recover(error)

    def fail_all(self, message: str, cause: Exception | None = None) -> None:
        """Fails every running and waiting request, and forgets the step in flight."""
        self._in_flight = None
        for request in self._scheduler.sequences:
            fail_request(self._scheduler, request, engine_error(message, cause))

    def _launch_next(self) -> LaunchedStep | None:
        """Schedules a step and starts its forward pass. Returns None if nothing can run."""
        if self._pause_state.stops_steps:
            return None
        self._scheduler.hasten(self._pause_state.awaited_amid_traffic)
        self._set_depth()
        step = self._scheduler.schedule(self._pause_state.may_start)
        for order in self._scheduler.host_copies:
            self._runner.execute(order)
        self._runner.copy_request_slots(self._scheduler.copies)
        if not any(batch.token_count for batch in step):
            return None
        return self._runner.launch(step)

    def _set_depth(self) -> None:
        drafter = self._runner.verifier.drafter
        if drafter is None:
            return
        depth = min(self.depths.depth, drafter.most_guesses)
        for row in self._scheduler.rows:
            row.set_depth(depth)

    def _sample(self, launched: LaunchedStep) -> None:
        self._outputs.settle(launched)
        self._runner.sample(launched)
        self._runner.accept(launched)

    def _process(self, launched: LaunchedStep) -> None:
        tokens = launched.read_tokens()  # waits for the step, and raises if it failed
        self.steps += 1
        self.error = None
        self.watchdog.failed_steps = 0
        if launched.slot_counts is not None:
            self._expert_load.add(np.asarray(launched.slot_counts), launched.placement)
        score_prompts(launched, self._runner)
        self._outputs.process(launched, tokens)
        now = self.watchdog.clock()
        self.depths.observe(launched, now - self._step_start)
        self._step_start = now
        self.after_step()

    def _recover(self, error: Exception) -> None:
        """A failed step takes all requests and the cache with it, but the engine goes on."""
        self.error = f"the engine's step failed: {DONATED if self._runner.weights.are_deleted else error}"
        self.watchdog.failed_steps += 1
        self.fail_all(self.error, error)
        self._scheduler.flush_prefixes()
        self._runner.recover(error)
