"""Counts the tokens that each expert has got: since the last reset, and within a record."""

import numpy as np

from moemesh.engine.loop.worker import Worker


class ExpertRecorder:
    """The engine's totals only grow, so each count is the difference between two copies of them.

    Every count is int64 [moe_layers, experts].
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        totals = worker.expert_load.totals()
        self._at_reset = totals
        self._at_record_start = totals
        self._at_record_stop: np.ndarray | None = totals  # None while recording

    def since_reset(self, *, reset: bool) -> np.ndarray:
        """The count since the last reset. With `reset`, the next count starts from here."""
        totals = self._totals()
        counts = totals - self._at_reset
        if reset:
            self._at_reset = totals
        return counts

    def start_record(self) -> None:
        self._at_record_start = self._totals()
        self._at_record_stop = None

    def stop_record(self) -> None:
        if self._at_record_stop is None:
            self._at_record_stop = self._totals()

    def recorded(self) -> np.ndarray:
        """The count of the latest record, which may still be running."""
        end = self._totals() if self._at_record_stop is None else self._at_record_stop
        return end - self._at_record_start

    def _totals(self) -> np.ndarray:
        return self._worker.call(self._worker.expert_load.totals)
