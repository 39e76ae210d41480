"""Rebalancing a running engine, on request or every so many steps."""

import itertools
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from moemesh.engine.hosts.orders import BeginRebalance, CommitChange, MoveExperts
from moemesh.engine.live.changes import PendingChange
from moemesh.engine.loop.worker import Worker
from moemesh.engine.results import Rebalance
from moemesh.errors import InputError, MoemeshError, brief, one_line
from moemesh.files import read_json_object
from moemesh.model.decoder import Decoder
from moemesh.sharding.balance import device_loads, plan_placement, utilization
from moemesh.sharding.placement import Placement, check_placement, placement_from_json
from moemesh.type_aliases import JsonObject

type PlacementSource = Placement | JsonObject | str | os.PathLike[str]  # a placement or a load record, or its path
type Planner = Callable[..., Placement]  # `plan_placement`, for one model on one mesh

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    is_automatic: bool
    every_steps: int
    layers_per_step: int
    good_enough: float  # utilisation above which an automatic rebalance is skipped


def planner(model: Decoder, mesh: Mesh) -> Planner:
    rule = model.moe.router.rule if model.moe else None
    hosts = len({d.process_index for d in mesh.devices.flat})
    groups = rule.groups if rule and rule.top_groups < rule.groups else 1
    return partial(plan_placement, devices=mesh.size, groups=groups, hosts=hosts)


def read_placement(placement: Any) -> Placement | dict[str, Any] | None:
    """A placement, or a load record to plan one from. Either may be in a file."""
    content = read_json_object(Path(placement).expanduser()) if isinstance(placement, str | os.PathLike) else placement
    if isinstance(content, dict):
        origin = "the dict" if content is placement else placement
        return content if "logical_count" in content else placement_from_json(content, origin)
    if not isinstance(placement, Placement | None):
        raise InputError(f"placement must be a Placement, a load record or the path of either, not {brief(placement)}")
    return placement


class Rebalancer:
    """Plans on its caller's thread, or on one of its own. The engine's thread only launches the moves."""

    def __init__(self, worker: Worker, policy: Policy, plan: Planner, devices: int) -> None:
        self._worker = worker
        self._policy = policy
        self._plan = plan
        self._devices = devices
        self._seen = worker.expert_load.totals()
        self._due = policy.every_steps
        self._thread: threading.Thread | None = None
        self.rebalances = self.moved_slots = 0
        self.error: str | None = None  # of the latest attempt
        if policy.is_automatic and self._seen.size:
            worker.loop.after_step = self._start_if_due

    def rebalance(
        self, load: np.ndarray, placement: Placement | None = None, max_moves: int | None = None
    ) -> Rebalance:
        changes = self._worker.changes
        change = PendingChange(BeginRebalance())
        with changes.queued(change):
            changes.wait(change, change.has_turn)
            with changes.locked(change):
                current = self._worker.weights.placement
                new = placement or self._plan(load, current=current, max_moves=max_moves)
                check_placement(new, len(load), load.shape[1], self._devices)
                moved = self._move(change, current.physical_to_logical, new.physical_to_logical)
                self.rebalances += bool(moved)
                self.moved_slots += moved
                self.error = None
        before, after = (utilization(device_loads(load, one, self._devices)) for one in (current, new))
        return Rebalance(moved_slots=moved, utilization_before=before, utilization_after=after)

    def _move(self, change: PendingChange, old: np.ndarray, table: np.ndarray) -> int:
        """From one table of [moe_layers, slots] to another. Returns the number of slots that changed."""
        if table.shape != old.shape:
            raise InputError(f"the placement has {table.shape[1]} slots, but the engine has {old.shape[1]}")
        layers = np.flatnonzero((old != table).any(1)).tolist()
        if not layers:
            return 0
        worker = self._worker
        try:
            worker.changes.stage(change)
            worker.commit(partial(worker.runner.execute, CommitChange()))
            for chunk in map(list, itertools.batched(layers, self._policy.layers_per_step)):
                order = MoveExperts(chunk, table[chunk])
                jax.block_until_ready(worker.commit(partial(worker.runner.execute, order)))
        except Exception as error:
            self.error = f"moving experts failed: {one_line(error)}"
            raise MoemeshError(self.error) from error
        return int((old != table).sum())

    def _start_if_due(self) -> None:
        if self._worker.loop.steps >= self._due and not (self._thread and self._thread.is_alive()):
            totals = self._worker.expert_load.totals()
            self._due = self._worker.loop.steps + self._policy.every_steps
            load = totals - self._seen
            self._seen = totals
            self._thread = threading.Thread(target=self._run, args=(load,), name="moemesh-rebalancer", daemon=True)
            self._thread.start()

    def _run(self, load: np.ndarray) -> None:
        try:
            if (
                utilization(device_loads(load, self._worker.weights.placement, self._devices))
                <= self._policy.good_enough
            ):
                self.rebalance(load)
        except Exception as error:
            if not self._worker.has_stopped:
                self.error = one_line(error)
                logger.error("A rebalance failed, and will be tried again: %s", self.error)
