"""The dispatch plan as a Mosaic GPU kernel, with a block to a token.

A token's row is the number of earlier tokens that need the same peer. Each block counts that for its own token,
so no block waits for another and no atomics are needed.
"""

import functools
import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.exchange.base import Plan
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion

FEW_TOKENS = 32  # these are counted one by one, which saves the launch that would spread them over the lanes
PEERS_AT_ONCE = 32  # more counts than these do not fit in registers


def plan_dispatch(slots: Array, peers: int, slots_per_peer: int, version: KernelVersion) -> Plan:
    """See `api.plan_dispatch`."""
    tokens, top_k = slots.shape
    counts_across_lanes = tokens > FEW_TOKENS

    def plan(
        token: Array,
        slots_ref: Ref,  # [tokens, top_k]
        counted_ref: Ref,  # the slots again: [top_k, tiles, LANES] if they are counted across lanes
        row_ref: Ref,  # out: [peers, tokens]
        token_ref: Ref,  # out: [peers, tokens]
        counts_ref: Ref,  # out: [peers]
    ) -> None:
        def plan_group(group: _PeerGroup) -> None:
            if counts_across_lanes:
                earlier = group.count_across_lanes(counted_ref, token)
            else:
                earlier = group.count_one_by_one(counted_ref, token)
            own_needs = group.needed_by_token(slots_ref, token)

            for peer, row, is_needed in zip(group.peers, earlier, own_needs, strict=True):
                row_ref[peer, token] = jnp.where(is_needed == 1, row, -1)
                # A token that does not need the peer fills its buffer from the end.
                token_ref[peer, jnp.where(is_needed == 1, row, tokens - 1 - (token - row))] = token

            @pl.when(token == tokens - 1)
            def write_counts() -> None:
                for peer, row, is_needed in zip(group.peers, earlier, own_needs, strict=True):
                    counts_ref[peer] = row + is_needed

        for first in range(0, peers, PEERS_AT_ONCE):
            stop = min(first + PEERS_AT_ONCE, peers)
            plan_group(_PeerGroup(range(first, stop), slots_per_peer, top_k))

    counted = slots
    if counts_across_lanes:
        counted = mosaic.pad_to_lanes(slots.T, -1).reshape(top_k, -1, LANES)
    table = jax.ShapeDtypeStruct((peers, tokens), jnp.int32)
    counts = jax.ShapeDtypeStruct((peers,), jnp.int32)
    kernel = mosaic.launch(plan, [table, table, counts], blocks=tokens, version=version)
    return Plan(*kernel(slots, counted))


@dataclass(frozen=True)
class _PeerGroup:
    """The peers that a block counts for at one time. Each method returns a list with an entry for each of them."""

    peers: range
    slots_per_peer: int
    top_k: int

    def needed_by(self, slots: list[Array]) -> list[Array]:
        """1 if the peer holds any of the top-k slots, and else 0. They are one token's, or one token's in each lane."""
        # `lax.div` rounds towards zero, and a slot of -1 must give -1.
        holders = [lax.div(slot + self.slots_per_peer, self.slots_per_peer) - 1 for slot in slots]
        needs = []
        for peer in self.peers:
            matches = (holder == peer for holder in holders)
            needs.append(functools.reduce(operator.or_, matches))
        return [jnp.where(is_needed, 1, 0) for is_needed in needs]

    def needed_by_token(self, slots_ref: Ref, token: Array) -> list[Array]:
        return self.needed_by([slots_ref[token, rank] for rank in range(self.top_k)])

    def count_one_by_one(self, slots_ref: Ref, stop: Array) -> list[Array]:
        """How many of the tokens before `stop` need the peer."""

        def add_token(token: Array, counts: list[Array]) -> list[Array]:
            return _add(counts, self.needed_by_token(slots_ref, token))

        return lax.fori_loop(0, stop, add_token, [jnp.int32(0)] * len(self.peers))

    def count_across_lanes(self, tiles_ref: Ref, stop: Array) -> list[Array]:
        """The same count, where each lane takes one token of each tile, and the lanes' counts are summed at the end."""

        def add_tile(tile: Array, counts: list[Array]) -> list[Array]:
            is_counted = mosaic.lane_indices(LANES) + tile * LANES < stop
            slots = [mosaic.across_lanes(tiles_ref[rank, tile]) for rank in range(self.top_k)]  # each [LANES]
            counted_slots = [jnp.where(is_counted, slot, -1) for slot in slots]
            return _add(counts, self.needed_by(counted_slots))

        zeros = [mosaic.across_lanes(jnp.zeros(LANES, jnp.int32)) for _ in self.peers]
        lane_counts = lax.fori_loop(0, mosaic.ceil_div(stop, LANES), add_tile, zeros)
        return [jnp.sum(count) for count in lane_counts]


def _add(counts: list[Array], needs: list[Array]) -> list[Array]:
    return [count + need for count, need in zip(counts, needs, strict=True)]
