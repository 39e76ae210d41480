"""The dispatch plan as a Mosaic GPU kernel.

A token's row is the number of earlier tokens that need the same peer. Each block counts that for its own token,
so no block waits for another and no atomics are needed.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.exchange.plan import Plan
from moemesh.kernels.hopper import LANES

FEW_TOKENS = 32  # these are counted one by one, which saves the launch that would spread them over the lanes
PEERS_AT_ONCE = 32  # more counts than these do not fit in registers


def plan_on_gpu(slots: Array, peers: int, slots_per_peer: int, version: str) -> Plan:
    tokens, top_k = slots.shape
    is_tiled = tokens > FEW_TOKENS

    def needs(own_slots: list[Array], group: range) -> list[Array]:
        """For each peer of the group, 1 if it holds any of the slots: those of one token, or of one in each lane."""
        homes = [lax.div(slot + slots_per_peer, slots_per_peer) - 1 for slot in own_slots]  # lax.div rounds to zero
        is_needed = [functools.reduce(operator.or_, (home == peer for home in homes)) for peer in group]
        return [jnp.where(needed, 1, 0) for needed in is_needed]

    def needs_of(slots_ref: Any, token: Array, group: range) -> list[Array]:
        return needs([slots_ref[token, rank] for rank in range(top_k)], group)

    def count_one_by_one(slots_ref: Any, limit: Array, group: range) -> list[Array]:
        def add_token(token: Array, counts: list[Array]) -> list[Array]:
            return list(map(operator.add, counts, needs_of(slots_ref, token, group)))

        return lax.fori_loop(0, limit, add_token, [jnp.int32(0)] * len(group))

    def count_across_lanes(tiles_ref: Any, limit: Array, group: range) -> list[Array]:
        def add_tile(tile: Array, counts: list[Array]) -> list[Array]:
            is_counted = mosaic.lane_indices(LANES) + tile * LANES < limit
            own_slots = [mosaic.across_lanes(tiles_ref[rank, tile]) for rank in range(top_k)]  # each [LANES]
            counted_slots = [jnp.where(is_counted, slot, -1) for slot in own_slots]
            return list(map(operator.add, counts, needs(counted_slots, group)))

        zeros = [mosaic.across_lanes(jnp.zeros(LANES, jnp.int32)) for _ in group]
        return [jnp.sum(count) for count in lax.fori_loop(0, lax.div(limit + LANES - 1, LANES), add_tile, zeros)]

    def plan_group(group: range, token: Array, slots_ref: Any, counted_ref: Any, *results: Any) -> None:
        row_ref, token_ref, counts_ref = results
        earlier = (count_across_lanes if is_tiled else count_one_by_one)(counted_ref, token, group)
        own = needs_of(slots_ref, token, group)
        for peer, before, is_needed in zip(group, earlier, own, strict=True):
            row_ref[peer, token] = jnp.where(is_needed == 1, before, -1)
            token_ref[peer, jnp.where(is_needed == 1, before, tokens - 1 - (token - before))] = token

        @pl.when(token == tokens - 1)
        def write_counts() -> None:
            for peer, before, is_needed in zip(group, earlier, own, strict=True):
                counts_ref[peer] = before + is_needed

    def plan(token: Array, *refs: Any) -> None:
        for first in range(0, peers, PEERS_AT_ONCE):
            plan_group(range(first, min(first + PEERS_AT_ONCE, peers)), token, *refs)

    counted = mosaic.pad_to_lanes(slots.T, -1).reshape(top_k, -1, LANES) if is_tiled else slots
    results = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((peers, tokens), (peers, tokens), (peers,))]
    return Plan(*mosaic.launch(plan, results, blocks=tokens, version=version)(slots, counted))
