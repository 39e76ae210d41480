"""The types that the versions of the routed experts share, and their weighted sum.

A *pair* is one row of the input with one of its top-k experts.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.packed import Stack

# Runs the experts on pairs that are sorted by slot. It takes each pair's row of the input, int32 [pairs], and each
# slot's count of pairs, int32 [slots]. It returns float32 [pairs, width].
type RunSorted = Callable[[Array, Array], Array]


class Choices(NamedTuple):
    """What the router chose for each row."""

    slots: Array  # int32 [rows, top_k], counted from this device's first; -1 for an expert elsewhere
    weights: Array  # float32 [rows, top_k]


class ExpertStacks(NamedTuple):
    """One device's experts. Each computes `down(activation(gate(x), up(x)))`."""

    gate: Stack  # [layers, slots, inner, width]
    up: Stack  # [layers, slots, inner, width]
    down: Stack  # [layers, slots, width, inner]
    activation: Callable[[Array, Array], Array]


def add_results(total: Array, results: Array, places: Array, weights: Array) -> Array:
    """Adds each row's weighted results to `total` [rows, width].

    `places` [rows, top_k] says which row of `results` each pair has. A pair whose place is outside it adds nothing.
    """
    # Gathering in the order of top-k fixes the order of the sum, which a scatter-add would not.
    for place, weight in zip(places.T, weights.T, strict=True):
        is_here = (place >= 0) & (place < len(results))  # [rows]
        total += jnp.where(is_here[:, None], weight[:, None] * results[jnp.where(is_here, place, 0)], 0)
    return total
