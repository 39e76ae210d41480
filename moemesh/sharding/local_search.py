"""Improves one layer's placement by small changes, of which it makes no more than a budget allows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moemesh.sharding.placement import EMPTY

GOOD_ENOUGH = 0.995  # a layer this even is left alone
SHARPNESS = 20  # the search lowers the sum of exp(SHARPNESS * load / mean load), a smooth stand-in for the maximum
LARGEST_EXPONENT = 9
LEAST_GAIN = 1e-3  # as a share of the busiest device's term in that sum
LEAST_COST = 0.5  # what a change that costs no slot is rated by


class _Change(NamedTuple):
    merit: float  # its gain for each slot that it costs; 0 if there is no such change
    assignments: list[tuple[int, int]]  # slots, each with its new expert


class LocalSearch:
    """Relieves the busiest device again and again, by whichever change gains most for each slot that it costs.

    A change either swaps the experts of two slots, or gives a spare slot another copy of a hot expert. Each array over
    experts has one more entry at its end, so that `EMPTY` indexes an expert with no load.

    Args:
        load: [experts].
        row: [slots], the expert in each slot at the start.
        is_allowed: bool [experts, devices], where each expert may go.
    """

    def __init__(self, load: NDArray, row: NDArray, is_allowed: NDArray) -> None:
        devices = is_allowed.shape[1]
        self._load = np.append(load * devices / load.sum(), 0)  # scaled so that the mean device has 1
        self._first_row = row
        self._row = row.copy()
        self._slot_device = np.arange(len(row)) // (len(row) // devices)
        self._is_allowed = np.vstack([is_allowed, np.ones(devices, bool)])
        self._held = np.zeros(self._is_allowed.shape)  # [experts, devices]: the copies that each device holds
        np.add.at(self._held, (row, self._slot_device), row != EMPTY)
        self._measure()

    def run(self, budget: int) -> NDArray:
        """The improved row, which differs from the first in at most `budget` slots."""
        while self._device_loads.max() * GOOD_ENOUGH > 1:
            busiest_slots = np.flatnonzero(self._slot_device == self._device_loads.argmax())
            budget_left = budget - (1 - self._slot_costs).sum()
            swap = self._best_swap(busiest_slots, budget_left)
            replica = self._best_replica(busiest_slots, budget_left)
            change = max(swap, replica)
            if change.merit <= 0:
                break
            for slot, expert in change.assignments:
                self._assign(slot, expert)
            self._measure()
        return self._row

    def _assign(self, slot: int, expert: int) -> None:
        device = self._slot_device[slot]
        if self._row[slot] != EMPTY:
            self._held[self._row[slot], device] -= 1
        if expert != EMPTY:
            self._held[expert, device] += 1
        self._row[slot] = expert

    def _measure(self) -> None:
        """Works out everything that follows from the row."""
        self._copies = np.maximum(self._held.sum(1), 1)  # [experts]
        self._load_per_copy = self._load / self._copies  # [experts]
        self._device_loads = self._load_per_copy @ self._held  # [devices]
        self._may_take = self._is_allowed & (self._held == 0)  # [experts, devices]
        self._slot_costs = (self._row == self._first_row).astype(int)  # a slot that has changed is paid for

    def _best_swap(self, busiest_slots: NDArray, budget_left: int) -> _Change:
        """Swaps a slot of the busiest device with one elsewhere. The tables are [the busiest's slots, all slots]."""
        busiest = self._slot_device[busiest_slots[0]]
        own_experts = self._row[busiest_slots, None]
        other_loads = self._device_loads[self._slot_device]  # of each slot's device
        shed = self._load_per_copy[own_experts] - self._load_per_copy[self._row]
        penalty_before = 1 + self._penalty(other_loads)
        gain = penalty_before - self._penalty(self._device_loads[busiest] - shed) - self._penalty(other_loads + shed)

        can_give = self._may_take[own_experts, self._slot_device]
        can_take = self._may_take[self._row, busiest]
        is_possible = can_give & can_take & (self._slot_device != busiest)
        cost = self._slot_costs[busiest_slots, None] + self._slot_costs

        merit, own_index, other_slot = _best_entry(gain, is_possible, cost, budget_left)
        own_slot = busiest_slots[own_index]
        return _Change(merit, [(own_slot, self._row[other_slot]), (other_slot, self._row[own_slot])])

    def _best_replica(self, busiest_slots: NDArray, budget_left: int) -> _Change:
        """Copies an expert of the busiest device into a spare slot: one that is empty, or whose expert has others."""
        spare_slots = np.flatnonzero((self._row == EMPTY) | (self._copies[self._row] > 1))
        if not len(spare_slots):
            return _Change(0, [])
        own_experts = self._row[busiest_slots]
        evicted = self._row[spare_slots]
        spare_devices = self._slot_device[spare_slots]
        is_spare_device = np.eye(len(self._device_loads))[spare_devices]  # [spare slots, devices]

        # How the devices' loads change when a spare slot's expert loses that copy: [spare slots, devices].
        evicted_load_per_copy = self._load[evicted] / np.maximum(self._copies[evicted] - 1, 1)
        by_eviction = (self._held[evicted] - is_spare_device) * evicted_load_per_copy[:, None]
        by_eviction -= self._held[evicted] * self._load_per_copy[evicted, None]

        # How they change when one of the busiest's experts gains a copy there: [spare slots, own experts, devices].
        new_load_per_copy = self._load[own_experts] / (self._copies[own_experts] + 1)
        on_old_copies = self._held[own_experts] * (new_load_per_copy - self._load_per_copy[own_experts])[:, None]
        by_new_copy = on_old_copies + is_spare_device[:, None] * new_load_per_copy[:, None]

        new_loads = self._device_loads + by_eviction[:, None] + by_new_copy
        gain = self._penalty(self._device_loads).sum() - self._penalty(new_loads).sum(2)  # [spare slots, own experts]
        may_take = self._may_take[own_experts, spare_devices[:, None]]
        is_possible = may_take & (own_experts != EMPTY) & (own_experts != evicted[:, None])
        cost = self._slot_costs[spare_slots, None]

        merit, spare_index, own_index = _best_entry(gain, is_possible, cost, budget_left)
        return _Change(merit, [(spare_slots[spare_index], own_experts[own_index])])

    def _penalty(self, loads: NDArray) -> NDArray:
        """The term of a device with each of these loads, in the sum that the search lowers. The busiest now has 1."""
        exponent = SHARPNESS * (loads / self._device_loads.max() - 1)
        return np.exp(np.minimum(exponent, LARGEST_EXPONENT))


def _best_entry(gain: NDArray, is_possible: NDArray, cost: NDArray, budget_left: int) -> tuple[float, int, int]:
    """The highest merit in a table of changes, with its row and its column."""
    is_worthwhile = is_possible & (gain > LEAST_GAIN) & (cost <= budget_left)
    merit = np.where(is_worthwhile, gain / np.maximum(cost, LEAST_COST), 0)
    row, column = np.unravel_index(merit.argmax(), merit.shape)
    return merit.max(), int(row), int(column)
