"""How one block of a Mosaic GPU kernel finds the k-th smallest of a long row of integers, without sorting them.

One pass deals the row into groups, and keeps the smallest few of each in registers. A threshold with up to a few
hundred elements below it is then found from those. Only a wider one reads the row again. The sampler's top-k and
top-p use this, and so does the index of sparse attention.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import Ref

GROUPS = 1024  # element i is in group i % GROUPS, so a vector of this length has one element of each
LOADS = 8  # vectors in flight
STEP = LOADS * GROUPS  # a row is stored in whole steps
LARGEST = 2**31 - 1
_LAYOUT = plgpu.Layout.WG_STRIDED((GROUPS,), vec_size=4)

type Weigh = Callable[[Array], Array | float]  # gives each element of a vector its weight
type WeightsWithin = Callable[[list[Array]], list[Array]]  # gives the total weight up to each of some limits


class _Bounds(NamedTuple):
    """The range that a search has left, with both ends included."""

    low: Array
    high: Array


def count_once(_: Array) -> float:
    """The `Weigh` under which a sum of weights is a count."""
    return 1.0


class Row:
    """The first `length` elements of an int32 ref; or all of them, if that is None.

    Making one reads the row, and keeps the `kept` smallest elements of each group in registers.
    """

    def __init__(self, ref: Ref, kept: int, length: Array | None = None) -> None:
        self._ref = ref
        self._length = length

        def insert(ascending: list[Array], vector: Array, _: Array) -> list[Array]:
            """One round of an insertion sort, in all groups at once. The largest of each drops out."""
            result = []
            for held in ascending:
                result.append(jnp.minimum(held, vector))
                vector = jnp.maximum(held, vector)
            return result

        nothing_yet = [_filled(LARGEST, jnp.int32)] * (kept + 1)
        ascending = self._sweep(insert, nothing_yet)  # each [GROUPS]
        self._smallest = ascending[:kept]
        self._complete_up_to = jnp.min(ascending[kept]) - 1  # the registers have every element up to this

    def threshold(self, weigh: Weigh, needed: Array, low: Array, high: Array) -> Array:
        """The smallest value from `low` on within which the elements' weights add up to `needed`, or else `high`."""

        def weights_within(limits: list[Array]) -> list[Array]:
            return self.weights_within(limits, weigh)

        # The first cut finds out whether the answer is within what the registers hold.
        first_cut = jnp.minimum(self._complete_up_to, high)
        bounds = _narrow(weights_within, needed, _Bounds(low, high), [first_cut])
        return _search(weights_within, needed, bounds)

    def weights_within(self, limits: list[Array], weigh: Weigh) -> list[Array]:
        """For each of some ascending limits, the weight of the elements that do not exceed it."""

        def add(sums: list[Array], vector: Array) -> list[Array]:
            return _add_within(sums, limits, vector, weigh(vector))

        def from_registers() -> list[Array]:
            sums = _zero_sums(limits)
            for vector in self._smallest:
                sums = add(sums, vector)
            return _totals(sums)

        def from_memory() -> list[Array]:
            sums = self._sweep(lambda sums, vector, _: add(sums, vector), _zero_sums(limits))
            return _totals(sums)

        return lax.cond(limits[-1] <= self._complete_up_to, from_registers, from_memory)

    def index_of(self, value: Array, count: Array) -> Array:
        """The index at which `value` comes for the `count`-th time."""

        def matches_up_to(last_indices: list[Array]) -> list[Array]:
            def add(sums: list[Array], vector: Array, indices: Array) -> list[Array]:
                matches = (vector == value).astype(jnp.float32)
                return _add_within(sums, last_indices, indices, matches)

            sums = self._sweep(add, _zero_sums(last_indices))
            return _totals(sums)

        whole_row = _Bounds(jnp.int32(0), jnp.int32(self._ref.shape[0]))
        return _search(matches_up_to, count, whole_row)

    def _sweep(self, add: Callable[[list[Array], Array, Array], list[Array]], state: list[Array]) -> list[Array]:
        """Reads the row from memory, and folds each vector in with `state = add(state, vector, its indices)`."""

        def add_step(step: Array, state: list[Array]) -> list[Array]:
            starts = [step * STEP + load * GROUPS for load in range(LOADS)]
            parts = [self._ref.at[mosaic.window(start, GROUPS)] for start in starts]
            vectors = [plgpu.load(part, layout=_LAYOUT, optimized=False) for part in parts]
            for start, vector in zip(starts, vectors, strict=True):
                indices = start + plgpu.broadcasted_iota(jnp.int32, (GROUPS,), 0, layout=_LAYOUT)
                if self._length is not None:
                    vector = jnp.where(indices < self._length, vector, LARGEST)
                state = add(state, vector, indices)
            return state

        steps = self._ref.shape[0] // STEP if self._length is None else mosaic.ceil_div(self._length, STEP)
        return lax.fori_loop(0, steps, add_step, state)


def _filled(value: int, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(jnp.full(GROUPS, value, dtype), _LAYOUT)


def _zero_sums(limits: list[Array]) -> list[Array]:
    """For each limit, a sum for each group."""
    return [_filled(0, jnp.float32)] * len(limits)


def _add_within(sums: list[Array], limits: list[Array], vector: Array, weights: Array | float) -> list[Array]:
    return [total + jnp.where(vector <= limit, weights, 0.0) for total, limit in zip(sums, limits, strict=True)]


def _totals(sums: list[Array]) -> list[Array]:
    return [jnp.sum(vector) for vector in sums]


def _search(weights_within: WeightsWithin, needed: Array, bounds: _Bounds) -> Array:
    """The smallest limit within which there is the `needed` weight. It cuts the range in four until one is left."""

    def cut(bounds: _Bounds) -> _Bounds:
        quarter = lax.shift_right_logical(bounds.high - bounds.low, 2)  # the difference can need all 32 bits
        limits = [bounds.low + quarter * part for part in (1, 2, 3)]
        return _narrow(weights_within, needed, bounds, limits)

    return lax.while_loop(lambda bounds: bounds.low < bounds.high, cut, bounds).high


def _narrow(weights_within: WeightsWithin, needed: Array, bounds: _Bounds, limits: list[Array]) -> _Bounds:
    """Keeps the part of the range, between two of the limits, in which the weight reaches `needed`."""
    low, high = bounds
    for limit, weight in zip(limits, weights_within(limits), strict=True):
        high = jnp.where(weight >= needed, jnp.minimum(high, limit), high)
        low = jnp.where(weight >= needed, low, jnp.minimum(limit + 1, high))
    return _Bounds(low, high)
