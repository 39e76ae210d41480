"""The sort of the pairs and the loop over them, in plain JAX. The matmuls in the loop may be of any version."""

import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.experts.base import Choices, RunSorted, add_results
from moemesh.kernels.rounding import ceil_div


def sum_in_passes(x: Array, choices: Choices, num_slots: int, pass_size: int, run_sorted: RunSorted) -> Array:
    """Sorts this device's pairs by slot, and runs `pass_size` of them at a time until none is left."""
    rows, top_k = choices.slots.shape
    max_pairs = rows * min(top_k, num_slots)

    keys = jnp.where(choices.slots < 0, num_slots, choices.slots).ravel()  # so that other devices' pairs go last
    order = jnp.argsort(keys)  # [rows * top_k]
    places = jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, len(order)), unique_indices=True)
    places = jnp.where(choices.slots < 0, -1, places.reshape(rows, top_k))  # of each pair in that order
    pair_counts = jnp.zeros(num_slots, jnp.int32).at[keys].add(1, mode="drop")
    slot_ends = jnp.cumsum(pair_counts)  # [slots]

    def add_pass(index: Array | int, total: Array) -> Array:
        first = index * pass_size
        ends_in_pass = jnp.clip(slot_ends - first, 0, pass_size)
        sizes = jnp.diff(ends_in_pass, prepend=0)  # [slots]
        padded_order = jnp.pad(order, (0, -max_pairs % pass_size))
        pair_rows = lax.dynamic_slice_in_dim(padded_order, first, pass_size) // top_k
        results = run_sorted(pair_rows, sizes)  # [pass_size, width]
        return add_results(total, results, places - first, choices.weights)

    zeros = jnp.zeros(x.shape, jnp.float32)
    if pass_size == max_pairs:
        return add_pass(0, zeros)
    return lax.fori_loop(0, ceil_div(slot_ends[-1], pass_size), add_pass, zeros)
