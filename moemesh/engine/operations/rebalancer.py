"""Moves experts between the devices of a running engine (EPLB), on request or every so many steps."""

import logging
import math
import threading
import time
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from moemesh.engine.hosts.orders import BeginRebalance, CommitChange, MoveExperts
from moemesh.engine.live.changes import PendingChange
from moemesh.engine.live.move_budget import MoveBudget, automatic_bytes, bytes_of_one_expert
from moemesh.engine.loop.worker import Worker
from moemesh.engine.operations.sleep import weights_on_devices
from moemesh.engine.planning.expert_placement import PlacementPlanner
from moemesh.engine.results import Rebalance
from moemesh.errors import InputError, MoemeshError, one_line
from moemesh.sharding.balance import device_loads, utilization
from moemesh.sharding.placement import Placement, check_placement

REST_AFTER_PLANNING = 3  # times as long as a layer's planning took, if requests are running

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RebalancePolicy:
    """The `eplb` arguments of `load`."""

    is_automatic: bool
    every_steps: int
    layers_per_step: int  # the most that move between two steps
    good_enough: float  # the utilisation above which an automatic rebalance is skipped
    bytes_per_step: int | None = None  # the most that a device takes in between two steps; None is automatic


class Rebalancer:
    """Plans on its caller's thread, or on one of its own. The engine's thread only launches the moves."""

    def __init__(self, worker: Worker, policy: RebalancePolicy, planner: PlacementPlanner) -> None:
        self.rebalances = 0  # that moved anything
        self.moved_slots = 0
        self.error: str | None = None  # why the latest attempt failed
        self._worker = worker
        self._policy = policy
        self._planner = planner

        # For automatic rebalances, each of which plans for the load since the one before.
        self._totals_seen = worker.expert_load.totals()
        self._due_at_step = policy.every_steps
        self._thread: threading.Thread | None = None
        has_experts = self._totals_seen.size > 0
        if policy.is_automatic and has_experts:
            worker.loop.after_step = self._start_if_due

    def rebalance(
        self, load: np.ndarray, placement: Placement | None = None, max_moves: int | None = None
    ) -> Rebalance:
        """Moves to `placement`, or else to one that is planned for `load`, which is [moe_layers, experts]."""
        with weights_on_devices(self._worker):
            return self._rebalance(load, placement, max_moves)

    def _rebalance(self, load: np.ndarray, placement: Placement | None, max_moves: int | None) -> Rebalance:
        queue = self._worker.changes
        change = PendingChange(BeginRebalance())
        layers, experts = load.shape

        with queue.queued(change):
            queue.wait(change, change.has_turn)
            with queue.locked(change):
                current = self._worker.weights.placement
                if placement is None:
                    placement = self._plan(load, current, max_moves)
                check_placement(placement, layers, experts, self._planner.devices)
                moved = self._move(change, current.physical_to_logical, placement.physical_to_logical)
                if moved:
                    self.rebalances += 1
                self.moved_slots += moved
                self.error = None

        return Rebalance(
            moved_slots=moved,
            utilization_before=self._utilization(load, current),
            utilization_after=self._utilization(load, placement),
        )

    def _plan(self, load: np.ndarray, current: Placement, max_moves: int | None) -> Placement:
        """Plans layer by layer, with rests between: planning holds the GIL, which the engine's thread needs."""
        rows = []
        for layer_load, row in zip(load, current.physical_to_logical, strict=True):
            start = time.thread_time()
            planned = self._planner.replan(layer_load[None], Placement(row[None]), max_moves)
            rows.append(planned.physical_to_logical[0])
            if self._worker.scheduler.running:
                time.sleep(REST_AFTER_PLANNING * (time.thread_time() - start))
        return Placement(rows)

    def _budget(self) -> MoveBudget:
        policy = self._policy
        weights = self._worker.weights
        # Whoever asks for several layers at once, and names no bytes, means whole ones.
        automatic = automatic_bytes(weights.model) if policy.layers_per_step == 1 else math.inf

        def most_bytes() -> float:
            if policy.bytes_per_step is not None:
                return policy.bytes_per_step
            # An update, an adapter or a sleep waits for the rebalance's end, which may be thousands of steps away.
            return math.inf if self._worker.sleep_gate.has_several_callers else automatic

        lora_rank = self._worker.runner.compiler.programs.lora_rank if weights.adapter_pool.factors else 0
        return MoveBudget(policy.layers_per_step, most_bytes, bytes_of_one_expert(weights.model, lora_rank))

    def _move(self, change: PendingChange, old: np.ndarray, new: np.ndarray) -> int:
        """Goes from one table of [moe_layers, slots] to another. Returns the number of slots that changed."""
        if new.shape != old.shape:
            raise InputError(f"the placement has {new.shape[1]} slots, but the engine has {old.shape[1]}")
        differs = old != new
        if not differs.any():
            return 0

        worker = self._worker
        try:
            budget = self._budget()
            worker.changes.stage(change)
            worker.commit(partial(worker.runner.execute, CommitChange()))
            for chunk in budget.chunks(old, new, self._planner.devices):
                launch = partial(worker.runner.execute, MoveExperts(chunk.layers, chunk.rows))
                jax.block_until_ready(worker.commit(launch))
        except Exception as error:
            self.error = f"moving experts failed: {one_line(error)}"
            raise MoemeshError(self.error) from error
        return int(differs.sum())

    def _start_if_due(self) -> None:
        """The engine's thread calls this after each step."""
        steps = self._worker.loop.steps
        if steps < self._due_at_step:
            return
        if self._thread is not None and self._thread.is_alive():
            return

        totals = self._worker.expert_load.totals()
        load = totals - self._totals_seen
        self._totals_seen = totals
        self._due_at_step = steps + self._policy.every_steps
        self._thread = threading.Thread(
            target=self._rebalance_if_uneven, args=(load,), name="moemesh-rebalancer", daemon=True
        )
        self._thread.start()

    def _rebalance_if_uneven(self, load: np.ndarray) -> None:
        worker = self._worker
        try:
            with worker.sleep_gate.shared(worker.check_running):
                is_uneven = self._utilization(load, worker.weights.placement) <= self._policy.good_enough
                if is_uneven and not worker.pause_state.asleep:  # a sleeping engine has promised its memory to others
                    self._rebalance(load, None, None)
        except Exception as error:
            if not worker.has_stopped:
                self.error = one_line(error)
                logger.error("A rebalance failed, and will be tried again: %s", self.error)

    def _utilization(self, load: np.ndarray, placement: Placement) -> float:
        return utilization(device_loads(load, placement, self._planner.devices))
