"""Top-k and top-p as one Mosaic GPU kernel, with a block to a row.

One pass deals the row's gaps into groups, and keeps the smallest few of each in registers. A filter that leaves up to
a few hundred tokens is then decided from those. Only a wider one reads the row again. Gaps are not negative, so
they are compared as the integers that their bits spell.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic

GROUPS = 2048
KEPT = 3  # gaps of each group
LOADS = 4  # vectors in flight
WAYS = 4  # the parts into which one round of the search cuts its range
INFINITY = int(np.float32(np.inf).view(np.int32))
LAYOUT = plgpu.Layout.WG_STRIDED((GROUPS,), vec_size=4)

type Weigh = Callable[[Array], Array | float]


def widest_gap_on_gpu(gaps: Array, top_k: Array, tail: Array, version: str) -> Array:
    rows, vocab = gaps.shape
    steps = pl.cdiv(vocab, LOADS * GROUPS)
    padded = jnp.pad(gaps.view(jnp.int32), ((0, 0), (0, -vocab % (LOADS * GROUPS))), constant_values=INFINITY)

    def top_k_and_top_p(row: Array, gaps_ref: Any, top_k_ref: Any, tail_ref: Any, widest_ref: Any) -> None:
        count = top_k_ref[row].astype(jnp.float32)
        share = tail_ref[row]

        def sweep(add: Callable[[list[Array], Array], list[Array]], state: list[Array]) -> list[Array]:
            def add_step(step: Array, state: list[Array]) -> list[Array]:
                parts = [gaps_ref.at[row, step * LOADS + load] for load in range(LOADS)]
                for vector in [plgpu.load(part, layout=LAYOUT, optimized=False) for part in parts]:
                    state = add(state, vector)
                return state

            return lax.fori_loop(0, steps, add_step, state)

        def search() -> Array:
            *nearest, beyond = sweep(_insert, [_filled(INFINITY, jnp.int32)] * (KEPT + 1))
            known = jnp.min(beyond) - 1  # `nearest` has every gap up to this

            def weights_within(limits: list[Array], weigh: Weigh) -> list[Array]:
                def add(sums: list[Array], vector: Array) -> list[Array]:
                    weights = weigh(vector)
                    return [s + jnp.where(vector <= limit, weights, 0.0) for s, limit in zip(sums, limits, strict=True)]

                def from_registers() -> list[Array]:
                    sums = [_filled(0, jnp.float32)] * len(limits)
                    for vector in nearest:
                        sums = add(sums, vector)
                    return [jnp.sum(vector) for vector in sums]

                def from_memory() -> list[Array]:
                    return [jnp.sum(vector) for vector in sweep(add, [_filled(0, jnp.float32)] * len(limits))]

                return lax.cond(limits[-1] <= known, from_registers, from_memory)

            def smallest(weigh: Weigh, needed: Array, high: Array) -> Array:
                """The smallest gap within which the weights add up to `needed`, or else `high`."""

                def narrow(low: Array, high: Array, limits: list[Array]) -> tuple[Array, Array]:
                    for limit, weight in zip(limits, weights_within(limits, weigh), strict=True):
                        high = jnp.where(weight >= needed, jnp.minimum(high, limit), high)
                        low = jnp.where(weight >= needed, low, jnp.minimum(limit + 1, high))
                    return low, high

                def cut(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
                    low, high = bounds
                    part = lax.div(high - low, WAYS)
                    return narrow(low, high, [low + part * way for way in range(1, WAYS)])

                bounds = narrow(jnp.int32(0), high, [jnp.minimum(known, high)])
                return lax.while_loop(lambda bounds: bounds[0] < bounds[1], cut, bounds)[1]

            def by_mass() -> Array:
                (mass,) = weights_within([widest], _odds)
                return smallest(_odds, jnp.maximum((1 - share) * mass, 1.0), widest)

            everything = jnp.int32(INFINITY)
            widest = lax.cond(count > 0, lambda: smallest(lambda _: 1.0, count, everything), lambda: everything)
            return lax.cond(share > 0, by_mass, lambda: widest)

        widest_ref[row] = lax.cond((count > 0) | (share > 0), search, lambda: jnp.int32(INFINITY))

    kernel = mosaic.launch(top_k_and_top_p, jax.ShapeDtypeStruct((rows,), jnp.int32), blocks=rows, version=version)
    return kernel(padded.reshape(rows, -1, GROUPS), top_k, tail).view(jnp.float32)


def _filled(value: int, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.full(GROUPS, value, dtype), LAYOUT)


def _insert(ascending: list[Array], vector: Array) -> list[Array]:
    """Puts each element into its group's ordered list, whose last one drops out."""
    result = []
    for held in ascending:
        result.append(jnp.minimum(held, vector))
        vector = jnp.maximum(held, vector)
    return result


def _odds(gaps: Array) -> Array:
    return jnp.exp(-lax.bitcast_convert_type(gaps, jnp.float32))
