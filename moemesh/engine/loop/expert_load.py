"""The books of expert load, kept from what each step counted."""

import itertools
from collections import deque

import numpy as np
from numpy.typing import NDArray

from moemesh.sharding.balance import utilization
from moemesh.sharding.placement import EMPTY, Placement

WINDOWS = (10, 100, 1000)  # steps


class ExpertLoad:
    """Totals only grow. A reader that wants the load since some time keeps the totals of that time."""

    def __init__(self, placement: Placement, experts: int, devices: int) -> None:
        self._placement = placement
        self._devices = devices
        self._by_slot = np.zeros(placement.physical_to_logical.shape, np.int64)  # under that placement
        self._by_expert = np.zeros((len(self._by_slot), experts), np.int64)  # before it
        self._utilizations: deque[float] = deque(maxlen=max(WINDOWS))

    def add(self, counts: NDArray, placement: Placement) -> None:
        """One step's tokens in each slot, [moe_layers, slots]."""
        if placement is not self._placement:
            self._by_expert = self.totals()
            self._placement = placement
            self._by_slot[:] = 0
        self._by_slot += counts
        is_alone = self._devices == 1
        self._utilizations.append(
            1.0 if is_alone else utilization(counts.reshape(len(counts), self._devices, -1).sum(2))
        )

    def totals(self) -> NDArray[np.int64]:
        """[moe_layers, experts]"""
        totals = self._by_expert.copy()
        table = self._placement.physical_to_logical
        layers, slots = np.nonzero(table != EMPTY)
        np.add.at(totals, (layers, table[layers, slots]), self._by_slot[layers, slots])
        return totals

    def utilization(self) -> dict[int, float]:
        """The mean over each of `WINDOWS`; empty until there has been a step."""
        latest = {steps: list(itertools.islice(reversed(self._utilizations), steps)) for steps in WINDOWS}
        return {steps: sum(values) / len(values) for steps, values in latest.items() if values}
