"""The dispatch plan, and the sum of what comes back, in plain JAX."""

import jax.numpy as jnp
from jax import Array

from moemesh.kernels.exchange.base import Plan


def plan_dispatch(slots: Array, peers: int, slots_per_peer: int) -> Plan:
    """See `api.plan_dispatch`."""
    tokens = len(slots)
    peer = jnp.arange(peers)[:, None]
    token = jnp.arange(tokens)
    holders = slots // slots_per_peer  # [tokens, top_k]; -1 rounds down to -1
    is_needed = (holders == peer[:, :, None]).any(2)  # [peers, tokens]

    row_if_needed = jnp.cumsum(is_needed, axis=1) - is_needed  # the earlier tokens that need the peer
    row_if_not_needed = tokens - 1 - (token - row_if_needed)
    row = jnp.where(is_needed, row_if_needed, row_if_not_needed)
    token_in_row = jnp.zeros_like(row).at[peer, row].set(token, unique_indices=True)
    return Plan(row=jnp.where(is_needed, row_if_needed, -1), token=token_in_row, counts=is_needed.sum(1))


def sum_rows(returned: Array, rows: Array) -> Array:
    """`api.combine` without a norm: float32 [tokens, width]."""
    peers, tokens = rows.shape
    total = jnp.zeros((tokens, returned.shape[1]), jnp.float32)
    for peer in range(peers):
        indices = peer * tokens + jnp.maximum(rows[peer], 0)  # [tokens]
        part = returned.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        total += jnp.where(rows[peer, :, None] >= 0, part, 0)
    return total
