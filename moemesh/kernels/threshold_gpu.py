"""How one block of a Mosaic GPU kernel finds the k-th smallest of a long row of integers, without sorting them.

One pass deals the row into groups, and keeps the smallest few of each in registers. A threshold with up to a few
hundred elements below it is then found from those. Only a wider one reads the row again.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic

GROUPS = 1024
LOADS = 8  # vectors in flight
STEP = LOADS * GROUPS  # a row is stored in whole steps
LARGEST = 2**31 - 1
_LAYOUT = plgpu.Layout.WG_STRIDED((GROUPS,), vec_size=4)

type Weigh = Callable[[Array], Array | float]


class Row:
    """The first `length` elements of an int32 ref; or all of them, if that is None."""

    def __init__(self, ref: Any, kept: int, length: Array | None = None) -> None:
        self._ref = ref
        self._length = length

        def insert(ascending: list[Array], vector: Array, _: Array) -> list[Array]:
            result = []
            for held in ascending:
                result.append(jnp.minimum(held, vector))
                vector = jnp.maximum(held, vector)
            return result

        *self._smallest, beyond = self._sweep(insert, [_filled(LARGEST, jnp.int32)] * (kept + 1))
        self._known = jnp.min(beyond) - 1  # the registers have every element up to this

    def threshold(self, weigh: Weigh, needed: Array, low: Array, high: Array) -> Array:
        """The smallest value from `low` on within which the elements' weights add up to `needed`, or else `high`."""

        def weights(limits: list[Array]) -> list[Array]:
            return self.weights_within(limits, weigh)

        return _search(weights, needed, _narrow(weights, needed, (low, high), [jnp.minimum(self._known, high)]))

    def weights_within(self, limits: list[Array], weigh: Weigh) -> list[Array]:
        """For each of some ascending limits, the weight of the elements that do not exceed it."""

        def from_registers() -> list[Array]:
            sums = [_filled(0, jnp.float32)] * len(limits)
            for vector in self._smallest:
                sums = _add_within(sums, limits, vector, weigh(vector))
            return [jnp.sum(vector) for vector in sums]

        def from_memory() -> list[Array]:
            return self._sums(limits, lambda vector, _: (vector, weigh(vector)))

        return lax.cond(limits[-1] <= self._known, from_registers, from_memory)

    def place_of(self, value: Array, count: Array) -> Array:
        """The index at which `value` comes for the `count`-th time."""

        def counts(limits: list[Array]) -> list[Array]:
            return self._sums(limits, lambda vector, indices: (indices, (vector == value).astype(jnp.float32)))

        return _search(counts, count, (jnp.int32(0), jnp.int32(self._ref.shape[0])))

    def _sums(self, limits: list[Array], measure: Callable[[Array, Array], tuple[Array, Any]]) -> list[Array]:
        """`measure(elements, indices)` gives what to compare with the limits, and the weights."""

        def add(sums: list[Array], vector: Array, indices: Array) -> list[Array]:
            return _add_within(sums, limits, *measure(vector, indices))

        return [jnp.sum(vector) for vector in self._sweep(add, [_filled(0, jnp.float32)] * len(limits))]

    def _sweep(self, add: Callable[[list[Array], Array, Array], list[Array]], state: list[Array]) -> list[Array]:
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

        steps = self._ref.shape[0] // STEP if self._length is None else lax.div(self._length + STEP - 1, STEP)
        return lax.fori_loop(0, steps, add_step, state)


def _filled(value: int, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.full(GROUPS, value, dtype), _LAYOUT)


def _add_within(sums: list[Array], limits: list[Array], vector: Array, weights: Array | float) -> list[Array]:
    return [total + jnp.where(vector <= limit, weights, 0.0) for total, limit in zip(sums, limits, strict=True)]


def _search(weights: Callable[[list[Array]], list[Array]], needed: Array, bounds: tuple[Array, Array]) -> Array:
    """Cuts the range in four until one value is left."""

    def cut(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        quarter = lax.shift_right_logical(high - low, 2)  # the difference can need all 32 bits
        return _narrow(weights, needed, bounds, [low + quarter * part for part in (1, 2, 3)])

    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], cut, bounds)[1]


def _narrow(
    weights: Callable[[list[Array]], list[Array]], needed: Array, bounds: tuple[Array, Array], limits: list[Array]
) -> tuple[Array, Array]:
    low, high = bounds
    for limit, weight in zip(limits, weights(limits), strict=True):
        high = jnp.where(weight >= needed, jnp.minimum(high, limit), high)
        low = jnp.where(weight >= needed, low, jnp.minimum(limit + 1, high))
    return low, high
