"""A stand-in for a checkpoint, with random weights that are the same on every mesh."""

import zlib
from pathlib import Path

import numpy as np

from moemesh.convert.checkpoint import Tensor
from moemesh.convert.matching import Binding

# Drawing billions of numbers would take minutes, so each tensor is a window on one cycle of them.
CYCLE = 1_000_003  # a prime, so that rows of any width do not repeat
SPREAD = 0.02


class RandomCheckpoint:
    def __init__(self, bindings: list[Binding]) -> None:
        noise = SPREAD * np.random.default_rng(0).standard_normal(CYCLE, np.float32)
        self.tensors: dict[str, Tensor] = {}
        self._cycles: dict[str, np.ndarray] = {}
        for binding in bindings:
            dtype, fill = binding.weight.buffer.dtype, binding.weight.origin.fill
            cycle = noise.astype(dtype) if fill is None else np.broadcast_to(np.array(fill, dtype), CYCLE)
            names = list(binding.names())
            self.tensors |= dict.fromkeys(names, Tensor(dtype, binding.tensor_shape, Path(), 0))
            self._cycles |= dict.fromkeys(names, cycle)

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        flat, at = into.reshape(-1), (zlib.crc32(name.encode()) + start) % CYCLE
        while flat.size:
            window = self._cycles[name][at : at + flat.size]
            flat[: window.size] = window
            flat, at = flat[window.size :], 0
