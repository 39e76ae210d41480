"""The dispatch plan: where in the buffers of one stage of the exchange each token goes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA


class Plan(NamedTuple):
    """A peer is a host or a device. Its buffer starts with the tokens that need it; the others fill it from the end."""

    row: Array  # int32 [peers, tokens]: each token's row in each buffer; -1 if it does not need that peer
    token: Array  # int32 [peers, tokens]: the token in each row
    counts: Array  # int32 [peers]: the rows in use in each buffer


def plan_dispatch(slots: Array, peers: int, slots_per_peer: int, *, version: str = XLA) -> Plan:
    """Gives a token one row for each peer that it needs. Rows are handed out in token order.

    Args:
        slots: int32 [tokens, top_k], the physical slots of each token's experts; -1 for none.
    """
    usage.record("plan", version if version in MOSAIC_VERSIONS else XLA)
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange.plan_gpu import plan_on_gpu

        return plan_on_gpu(slots, peers, slots_per_peer, version)
    peer = jnp.arange(peers)[:, None]
    token = jnp.arange(len(slots))
    is_needed = (slots // slots_per_peer == peer[:, :, None]).any(2)  # [peers, tokens]; -1 rounds down to -1
    earlier = jnp.cumsum(is_needed, axis=1) - is_needed
    place = jnp.where(is_needed, earlier, len(slots) - 1 - (token - earlier))
    tokens = jnp.zeros_like(place).at[peer, place].set(token, unique_indices=True)
    return Plan(jnp.where(is_needed, earlier, -1), tokens, is_needed.sum(1))
