"""Plans a placement that spreads a measured load evenly over the devices. An expert's replicas share its tokens."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moemesh import checks
from moemesh.defaults import MAX_SLOTS
from moemesh.errors import InputError, brief
from moemesh.sharding.load_record import check_load
from moemesh.sharding.placement import EMPTY, Placement, check_placement, slots_needed

GOOD_ENOUGH = 0.995  # a layer this even is left alone
SHARPNESS = 20  # the search lowers the sum of exp(SHARPNESS * load / mean load), a smooth stand-in for the maximum
LEAST_GAIN = 1e-3  # as a share of the busiest device's term in that sum


def plan_placement(
    load: ArrayLike,
    devices: int,
    redundant_experts: int = 0,
    current: Placement | None = None,
    max_moves: int | None = None,
    *,
    groups: int = 1,
    hosts: int = 1,
) -> Placement:
    """Replicates hot experts into the spare slots, and packs all of them. No device gets two copies of one.

    Args:
        load: [moe_layers, experts], the tokens that each expert got.
        current: the placement to start from. It also fixes the number of slots.
        max_moves: the most slots of `current` to change in each layer.
        groups: the router's groups of experts. If they divide evenly among `hosts`, each stays on one host.
    """
    counts = check_load(load)
    layers, experts = counts.shape
    checks.integer("devices", devices, 1, MAX_SLOTS)
    checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2)
    if experts % checks.integer("groups", groups, 1) or devices % checks.integer("hosts", hosts, 1):
        raise InputError(f"groups={groups} must divide {experts} experts, and hosts={hosts} {devices} devices")
    if not isinstance(current, Placement | None):
        raise InputError(f"current must be a Placement, not {brief(current)}")
    if current is not None:
        check_placement(current, layers, experts, devices)
    elif max_moves is not None:
        raise InputError("max_moves needs a current placement to count from")
    budget = MAX_SLOTS if max_moves is None else checks.integer("max_moves", max_moves, 0)
    hosts = 1 if groups % hosts else hosts
    slots = slots_needed(experts, devices, redundant_experts)

    def plan_layer(layer: int) -> NDArray:
        shares = counts[layer] / counts[layer].max() if counts[layer].any() else np.ones(experts)
        if current is None:
            row = _fresh(shares, devices, slots // devices, groups, hosts)
        else:
            row = current.physical_to_logical[layer]
        is_allowed = _own_hosts(row, experts, devices, groups, hosts)
        return _Search(shares, row, is_allowed).run(budget) if counts[layer].any() else row

    return Placement([plan_layer(layer) for layer in range(layers)])


def device_loads(load: ArrayLike, placement: Placement, devices: int) -> NDArray[np.float64]:
    """[moe_layers, devices]: the tokens that each device gets."""
    counts = check_load(load)
    table = placement.physical_to_logical
    check_placement(placement, len(counts), counts.shape[1], checks.integer("devices", devices, 1))
    copies = np.array([np.bincount(row[row != EMPTY]) for row in table])
    shares = np.where(table == EMPTY, 0, np.take_along_axis(counts / copies, table, axis=1))
    return shares.reshape(len(table), devices, -1).sum(2)


def utilization(loads: Any) -> float:
    """Mean device load over the largest, averaged over the layers of `loads` [layers, devices] that have any."""
    peaks = loads.max(1)
    return float((loads.mean(1)[peaks > 0] / peaks[peaks > 0]).mean()) if peaks.any() else 1.0


def _fresh(load: NDArray, devices: int, slots_each: int, groups: int, hosts: int) -> NDArray:
    if hosts == 1:
        return _deal(load, _copies(load, devices * slots_each, devices), devices, slots_each).ravel()
    members = np.arange(len(load)).reshape(groups, -1)
    rows = []
    for own_groups in _deal(load[members].sum(1), np.ones(groups, int), hosts, groups // hosts):
        own = members[own_groups].ravel()
        rows.append(np.append(own, EMPTY)[_fresh(load[own], devices // hosts, slots_each, 1, 1)])
    return np.concatenate(rows)


def _copies(load: NDArray, slots: int, most: int) -> NDArray:
    """Each spare slot goes to the expert whose copies have the most to do."""
    copies = np.ones(len(load), int)
    hottest = sorted((-share, expert) for expert, share in enumerate(load.tolist()))
    for _ in range(min(slots, most * len(load)) - len(load)):
        _, expert = heapq.heappop(hottest)
        copies[expert] += 1
        if copies[expert] < most:
            heapq.heappush(hottest, (-load[expert] / copies[expert], expert))
    return copies


def _deal(load: NDArray, copies: NDArray, bins: int, size: int) -> NDArray:
    """[bins, size]. In each round every bin gets one copy, and the lightest gets the heaviest that it lacks."""
    order = np.argsort(-load / copies, kind="stable")
    items = np.repeat(order, copies[order]).tolist()
    dealt = np.full((bins, size), EMPTY)
    totals = np.zeros(bins)
    for turn in range(size):
        lightest = np.argsort(totals, kind="stable").tolist()
        for item in items[turn * bins : (turn + 1) * bins]:
            # An expert's copies are adjacent, so only the round before can have dealt another.
            lightest.remove(chosen := next(b for b in lightest if not turn or dealt[b, turn - 1] != item))
            dealt[chosen, turn] = item
            totals[chosen] += load[item] / copies[item]
    return dealt


def _own_hosts(row: NDArray, experts: int, devices: int, groups: int, hosts: int) -> NDArray[np.bool_]:
    """[experts, devices]: whether a device is on the host that has most of the expert's group."""
    held = np.zeros((groups, hosts), int)
    size = experts // groups
    np.add.at(held, (row[row != EMPTY] // size, np.flatnonzero(row != EMPTY) // (len(row) // hosts)), 1)
    return held.argmax(1).repeat(size)[:, None] == np.arange(devices) // (devices // hosts)


class _Search:
    """Relieves the busiest device again and again, by whichever change gains most for each slot that it costs.

    The last entry of each array over experts stands for `EMPTY`.
    """

    def __init__(self, load: NDArray, row: NDArray, is_allowed: NDArray) -> None:
        devices = is_allowed.shape[1]
        self.load = np.append(load * devices / load.sum(), 0)  # so that the mean device has 1
        self.start = row
        self.row = row.copy()
        self.device = np.arange(len(row)) // (len(row) // devices)
        self.is_allowed = np.vstack([is_allowed, np.ones(devices, bool)])
        self.held = np.zeros(self.is_allowed.shape)  # [experts, devices]
        np.add.at(self.held, (row, self.device), row != EMPTY)

    def run(self, budget: int) -> NDArray:
        while True:
            self.copies = np.maximum(self.held.sum(1), 1)
            self.share = self.load / self.copies
            self.totals = self.share @ self.held
            if self.totals.max() * GOOD_ENOUGH <= 1:
                return self.row
            self.may_take = self.is_allowed & (self.held == 0)
            self.cost = (self.row == self.start).astype(int)  # a slot that has changed is paid for
            busiest = np.flatnonzero(self.device == self.totals.argmax())
            left = budget - (1 - self.cost).sum()
            merit, changes = max(self._best_swap(busiest, left), self._best_replica(busiest, left))
            if merit <= 0:
                return self.row
            for slot, expert in changes:
                self.held[self.row[slot], self.device[slot]] -= self.row[slot] != EMPTY
                self.held[expert, self.device[slot]] += expert != EMPTY
                self.row[slot] = expert

    def _best_swap(self, busiest: NDArray, left: int) -> tuple[float, list[tuple[int, int]]]:
        own = self.row[busiest, None]
        top = self.device[busiest[0]]
        theirs = self.totals[self.device]
        shed = self.share[own] - self.share[self.row]  # [own slots, all slots]
        gain = 1 + self._term(theirs) - self._term(self.totals[top] - shed) - self._term(theirs + shed)
        is_possible = self.may_take[own, self.device] & self.may_take[self.row, top] & (self.device != top)
        merit, (i, j) = _best(gain, is_possible, self.cost[busiest, None] + self.cost, left)
        return merit, [(busiest[i], self.row[j]), (j, self.row[busiest[i]])]

    def _best_replica(self, busiest: NDArray, left: int) -> tuple[float, list[tuple[int, int]]]:
        """A slot that is empty, or whose expert has other copies, takes a copy of one of the busiest device's."""
        spare = np.flatnonzero((self.row == EMPTY) | (self.copies[self.row] > 1))
        own = self.row[busiest]
        if not len(spare):
            return 0, []
        old, at = self.row[spare], np.eye(len(self.totals))[self.device[spare]]  # [spare, devices]
        dropped = (self.held[old] - at) * (self.load[old] / np.maximum(self.copies[old] - 1, 1))[:, None]
        dropped -= self.held[old] * self.share[old, None]
        thinner = self.load[own] / (self.copies[own] + 1)
        added = self.held[own] * (thinner - self.share[own])[:, None] + at[:, None] * thinner[:, None]
        gain = self._term(self.totals).sum() - self._term(self.totals + dropped[:, None] + added).sum(2)
        is_possible = self.may_take[own, self.device[spare, None]] & (own != EMPTY) & (own != old[:, None])
        merit, (i, j) = _best(gain, is_possible, self.cost[spare, None], left)
        return merit, [(spare[i], own[j])]

    def _term(self, totals: NDArray) -> NDArray:
        """1 for the busiest device."""
        return np.exp(np.minimum(SHARPNESS * (totals / self.totals.max() - 1), 9))


def _best(gain: NDArray, is_possible: NDArray, cost: NDArray, left: int) -> tuple[float, tuple[Any, ...]]:
    merit = np.where(is_possible & (gain > LEAST_GAIN) & (cost <= left), gain / np.maximum(cost, 0.5), 0)
    return merit.max(), np.unravel_index(merit.argmax(), merit.shape)
