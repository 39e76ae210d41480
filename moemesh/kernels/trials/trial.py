"""A trial, and the inputs that several of them need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from moemesh.kernels.selection import XLA
from moemesh.kernels.sequences import Sequences

PAGE_SIZE = 16
TOLERANCE = 1e-4  # of the largest result, for versions that differ only in the order of their sums
ROUNDING_TOLERANCE = 2**-7  # for those that round to bfloat16 on the way


@dataclass(frozen=True)
class Trial:
    operation: str  # a field of `Kernels`
    case: str
    function: Callable[..., Any]  # takes the arguments, and `version`
    arguments: tuple[Any, ...]
    bytes_moved: int = 0  # at the least
    flops: int = 0
    tolerance: float = TOLERANCE
    updates: int | None = None  # the argument that the last result replaces

    def run(self, version: str) -> Any:
        return jax.jit(partial(self.function, version=version))(*self.arguments)

    def error(self, version: str) -> float:
        return difference(jax.device_get(self.run(version)), jax.device_get(self.run(XLA)))


def difference(got: Any, want: Any) -> float:
    """The worst in any array of two trees, as a share of that array's largest finite value; NaN if there is one."""
    shares = []
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        exact = np.float64 if theirs.dtype.kind in "iu" else np.float32
        ours = np.asarray(ours, exact)
        theirs = np.asarray(theirs, exact)
        with np.errstate(invalid="ignore", divide="ignore"):
            gap = np.abs(ours - theirs).max(where=ours != theirs, initial=0)
            shares.append(gap / np.abs(theirs).max(where=np.isfinite(theirs), initial=0))
    return float(np.max(shares))


def make_sequences(lengths: list[tuple[int, int]]) -> Any:
    queries, length = np.array(lengths).T
    count = len(lengths)
    pages = np.random.default_rng(0).permutation(count * -(-length.max() // PAGE_SIZE)).reshape(count, -1)
    request_slots = np.arange(count)[::-1]
    owners = np.repeat(np.arange(count), queries)
    fields = count, np.sum(queries == 1), np.cumsum(queries) - queries, queries, length, request_slots, pages, owners
    return Sequences._make(np.array(field, np.int32) for field in fields)


def noise(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A long cycle of normal numbers, which is much quicker to make than as many fresh ones."""
    return np.resize(np.random.default_rng(len(shape)).standard_normal(100_003).astype(dtype), shape)
