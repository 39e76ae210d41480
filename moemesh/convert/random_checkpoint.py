"""A stand-in for a checkpoint, with random weights that are the same on every mesh."""

import zlib
from functools import cache

import numpy as np

from moemesh.convert.matching import Binding

# Drawing billions of numbers would take minutes, so each tensor is a window on one cycle of them.
CYCLE = 1_000_003  # a prime, so that rows of any width do not repeat
SPREAD = 0.02


class RandomCheckpoint:
    concurrency = 8

    def __init__(self, bindings: list[Binding]) -> None:
        random = np.random.default_rng(0)
        noise = SPREAD * random.standard_normal(CYCLE, np.float32)

        @cache
        def cycle(dtype: np.dtype, fill: float | None) -> np.ndarray:
            if fill is not None:
                return np.full(CYCLE, fill, dtype)
            is_packed = dtype.kind in "iu"
            return np.frombuffer(random.bytes(CYCLE * dtype.itemsize), dtype) if is_packed else noise.astype(dtype)

        self._cycles: dict[str, np.ndarray] = {}
        for binding in bindings:
            origin = binding.weight.origin
            self._cycles |= dict.fromkeys(binding.names(), cycle(origin.dtype, origin.fill))

    def dtype(self, name: str) -> np.dtype:
        return self._cycles[name].dtype

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        flat, at = into.reshape(-1), (zlib.crc32(name.encode()) + start) % CYCLE
        while flat.size:
            window = self._cycles[name][at : at + flat.size]
            flat[: window.size] = window
            flat, at = flat[window.size :], 0
