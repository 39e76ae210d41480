"""The dispatch plan as a Mosaic GPU kernel.

A token's row is the number of earlier tokens that go to the same device. Each block counts that for its own
token, with the other tokens spread over the lanes, so no block waits for another and no atomics are needed.
One more block for each device counts over all tokens.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import LANES
from moemesh.kernels.plan import Plan


def plan_on_gpu(slots: Array, devices: int, slots_per_device: int, version: str) -> Plan:
    tokens, top_k = slots.shape

    def count_tokens(tiles_ref: Any, targets: list[Array], limit: Array | int) -> list[Array]:
        """For each target device, how many of the tokens below `limit` go to it."""

        def add_tile(tile: Array, counts: list[Array]) -> list[Array]:
            is_counted = mosaic.lane_indices(LANES) + tile * LANES < limit
            homes = [device_of(mosaic.across_lanes(tiles_ref[rank, tile])) for rank in range(top_k)]  # each [LANES]
            goes_to = [functools.reduce(operator.or_, (home == t for home in homes)) for t in targets]
            return [n + jnp.where(goes & is_counted, 1, 0) for n, goes in zip(counts, goes_to, strict=True)]

        zeros = [mosaic.across_lanes(jnp.zeros(LANES, jnp.int32)) for _ in targets]
        return [jnp.sum(n) for n in lax.fori_loop(0, lax.div(limit + LANES - 1, LANES), add_tile, zeros)]

    def device_of(slot: Array) -> Array:
        return lax.div(slot + slots_per_device, slots_per_device) - 1  # lax.div rounds towards zero

    def kernel(block: Array, slots_ref: Any, tiles_ref: Any, device_ref: Any, row_ref: Any, counts_ref: Any) -> None:
        @pl.when(block < tokens)
        def plan_token() -> None:
            targets = [device_of(slots_ref[block, rank]) for rank in range(top_k)]
            for rank, row in enumerate(count_tokens(tiles_ref, targets, block)):
                target = targets[rank]
                repeats = (earlier == target for earlier in targets[:rank])
                device_ref[block, rank] = target
                row_ref[block, rank] = jnp.where(functools.reduce(operator.or_, repeats, target < 0), -1, row)

        @pl.when(block >= tokens)
        def count_device() -> None:
            (counts_ref[block - tokens],) = count_tokens(tiles_ref, [block - tokens], tokens)

    tiles = mosaic.pad_to_lanes(slots.T, -1).reshape(top_k, -1, LANES)
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (slots.shape, slots.shape, (devices,))]
    return Plan(*mosaic.launch(kernel, results, blocks=tokens + devices, version=version)(slots, tiles))
