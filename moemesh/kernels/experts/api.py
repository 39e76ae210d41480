"""The routed experts of one device: sort the pairs of row and expert, multiply, and sum each row's results."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.matmul.api import record_use, version_for
from moemesh.kernels.packed import Stack
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA

PASS_MARGIN = 2  # a pass holds this many times the pairs that even routing would bring to a device
SMALLEST_PASS = 64
GPU_PASS_BYTES = 2 * 10**9  # for the sorted rows and their activations

# From the rows of x, int32 [pairs] sorted by slot, and each slot's count of them, to float32 [pairs, width].
type RunSorted = Callable[[Array, Array], Array]


class Choices(NamedTuple):
    slots: Array  # int32 [rows, top_k], counted from this device's first; -1 for an expert elsewhere
    weights: Array  # float32 [rows, top_k]


class ExpertStacks(NamedTuple):
    gate: Stack  # [layers, slots, inner, width]
    up: Stack
    down: Stack  # [layers, slots, width, inner]
    activation: Callable[[Array, Array], Array]  # of the gate and up projections


def expert_sum(
    x: Array,
    choices: Choices,
    stacks: ExpertStacks,
    layer: Array | int,
    *,
    devices: int = 1,
    run_sorted: RunSorted | None = None,
    version: str = XLA,
    is_training: bool = False,
) -> Array:
    """The weighted sum of this device's experts for each row of x [rows, width], as float32.

    Every pair could be for this device, but about one in `devices` is. The GPU kernels make one pass with room for
    all, and touch only the part in use. The other versions make as many small passes as the routing needs.

    Args:
        run_sorted: stands in for the three matmuls.
    """
    rows, top_k = choices.slots.shape
    slot_count = stacks.gate.shape[1]
    expected = rows * top_k // devices
    if version in MOSAIC_VERSIONS and run_sorted is None and not is_training:
        from moemesh.kernels.experts import gpu as experts_gpu

        if all(version_for(stack, version) == version for stack in stacks[:3]) and experts_gpu.takes(*stacks[:2]):
            record_use(stacks.gate, version)
            return _on_gpu(x, choices, stacks, layer, expected, version)

    def run_matmuls(own: Array, sizes: Array) -> Array:
        inner = stacks.activation(*grouped_matmul(x[own], [stacks.gate, stacks.up], layer, sizes, version=version))
        return grouped_matmul(inner, [stacks.down], layer, sizes, version=version)[0]

    most = rows * min(top_k, slot_count)
    size = most if is_training else min(max(PASS_MARGIN * expected, SMALLEST_PASS), most)
    return _in_passes(x, choices, slot_count, size, run_sorted or run_matmuls)


def _on_gpu(x: Array, choices: Choices, stacks: ExpertStacks, layer: Array | int, expected: int, version: str) -> Array:
    """Where room for every pair would be too large, as with many data rows, it takes the rows in equal parts."""
    from moemesh.kernels.experts.gpu import run_experts

    rows, top_k = choices.slots.shape
    _, slot_count, inner, width = stacks.gate.shape
    row_bytes = 2 * (width + inner) * min(top_k, slot_count)
    most_rows = max(GPU_PASS_BYTES // row_bytes, 1)
    size = -(-rows // -(-rows // most_rows))

    def run_part(part: tuple[Array, Choices]) -> Array:
        own, (slots, weights) = part
        y, places = run_experts(own, slots, *stacks, layer, expected * size // rows, version)
        return _add_results(jnp.zeros(own.shape, jnp.float32), y, places, weights)

    def in_parts(array: Array) -> Array:
        return jnp.pad(array, ((0, -rows % size), (0, 0)), constant_values=-1).reshape(-1, size, array.shape[1])

    if size == rows:
        return run_part((x, choices))
    return lax.map(run_part, jax.tree.map(in_parts, (x, choices))).reshape(-1, width)[:rows]


def _in_passes(x: Array, choices: Choices, slot_count: int, size: int, run_sorted: RunSorted) -> Array:
    rows, top_k = choices.slots.shape
    most = rows * min(top_k, slot_count)
    keys = jnp.where(choices.slots < 0, slot_count, choices.slots).ravel()
    order = jnp.argsort(keys)  # of the pairs (row, rank), by slot, with those for other devices last
    places = jnp.zeros_like(order).at[order].set(lax.iota(jnp.int32, len(order)), unique_indices=True)
    places = jnp.where(choices.slots < 0, -1, places.reshape(rows, top_k))
    ends = jnp.cumsum(jnp.zeros(slot_count, jnp.int32).at[keys].add(1, mode="drop"))

    def add_pass(number: Array | int, total: Array) -> Array:
        first = number * size
        sizes = jnp.diff(jnp.clip(ends - first, 0, size), prepend=0)
        own = lax.dynamic_slice_in_dim(jnp.pad(order, (0, -most % size)), first, size) // top_k
        return _add_results(total, run_sorted(own, sizes), places - first, choices.weights)

    zeros = jnp.zeros(x.shape, jnp.float32)
    return add_pass(0, zeros) if size == most else lax.fori_loop(0, -(-ends[-1] // size), add_pass, zeros)


def _add_results(total: Array, y: Array, places: Array, weights: Array) -> Array:
    """Adds the weighted rows of y at `places` [rows, top_k], leaving out those that lie outside it."""
    # Gathering in the order of top-k fixes the order of the sum, which a scatter-add would not.
    for place, weight in zip(places.T, weights.T, strict=True):
        is_here = (place >= 0) & (place < len(y))
        total += jnp.where(is_here[:, None], weight[:, None] * y[jnp.where(is_here, place, 0)], 0)
    return total
