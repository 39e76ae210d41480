"""The dropless exchange of tokens between devices. Everything here runs inside `shard_map`.

A token travels once to each device that holds any of its experts. A buffer with a row for every token
therefore holds the worst case, and nothing is ever dropped.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.defaults import PADDED, RAGGED
from moemesh.kernels.plan import Plan, plan_dispatch
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR
from moemesh.sharding.wire import Sizes, swap


def own_share(x: Array) -> Array:
    """This device's slice of the tokens [tokens, ...] that its tensor group has in common."""
    tp = lax.axis_size(TENSOR)
    if tp == 1:
        return x
    x = jnp.pad(x, [(0, -len(x) % tp)] + [(0, 0)] * (x.ndim - 1))
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * (len(x) // tp), len(x) // tp)


def join_shares(share: Array, length: int, axis: int = 0) -> Array:
    """The inverse of `own_share`, along any axis."""
    whole = share if lax.axis_size(TENSOR) == 1 else lax.all_gather(share, TENSOR, axis=axis, tiled=True)
    return lax.slice_in_dim(whole, 0, length, axis=axis)


def choose_replicas(experts: Array, slots: Array, first: Array, count: Array) -> Array:
    """The physical slot for each of `experts` [tokens, top_k]. Tokens take an expert's replicas in turn."""
    turn = jnp.arange(len(experts))[:, None] + lax.axis_index(ALL_DEVICES)
    return slots[first[experts] + turn % count[experts]]


def exchange(
    slots: Array,
    payloads: Any,
    run_experts: Callable[[Array, Any], Array],
    *,
    slots_per_device: int,
    wire_dtype: jnp.dtype,
    plan_version: str,
    kind: str = PADDED,
) -> Array:
    """Sends tokens to their experts, and sums what comes back. One collective each way carries everything.

    Args:
        slots: int32 [tokens, top_k], physical slots; -1 for padding.
        payloads: a tree of arrays [tokens, ...] that travel with the tokens.
        run_experts: takes the slots on this device [rows, top_k], with -1 for all others, and the payloads
            [rows, ...]; returns float32 [rows, width].
        wire_dtype: the type in which results travel back.
        kind: whether whole buffers travel, or only their rows in use.

    Returns:
        float32 [tokens, width].
    """
    devices = lax.axis_size(ALL_DEVICES)
    if devices == 1:
        return run_experts(slots, payloads)
    with jax.named_scope("plan"):
        plan = plan_dispatch(slots, devices, slots_per_device, version=plan_version)
        sizes = Sizes(plan.counts, swap(plan.counts, None)) if kind == RAGGED else None
    with jax.named_scope("dispatch"):
        arrived = dispatch(plan, slots % slots_per_device, payloads, sizes)
    with jax.named_scope("experts"):
        results = run_experts(*arrived)
    with jax.named_scope("combine"):
        return combine(plan, results.astype(wire_dtype), sizes and Sizes(sizes.received, sizes.sent))


def dispatch(plan: Plan, local_slots: Array, payloads: Any, sizes: Sizes | None = None) -> tuple[Array, Any]:
    """Returns the slots and payloads that arrive here, [devices * tokens, ...], ordered by sender."""
    devices, tokens = len(plan.counts), len(local_slots)
    token = jnp.broadcast_to(jnp.arange(tokens)[:, None], plan.row.shape)
    row = jnp.where(plan.row < 0, tokens, plan.row)  # out of range, so not written
    source = jnp.zeros((devices, tokens), jnp.int32).at[plan.device, row].set(token, mode="drop")
    is_used = jnp.arange(tokens) < plan.counts[:, None]  # [devices, tokens]
    is_for_device = plan.device[source] == jnp.arange(devices)[:, None, None]  # [devices, tokens, top_k]
    # Counted from 1 on the way, because a row that is not sent arrives as zeros.
    slots = jnp.where(is_used[:, :, None] & is_for_device, local_slots[source] + 1, 0).reshape(devices * tokens, -1)
    slots, payloads = swap((slots, jax.tree.map(lambda payload: payload[source.ravel()], payloads)), sizes)
    return slots - 1, payloads


def combine(plan: Plan, results: Array, sizes: Sizes | None = None) -> Array:
    """Returns results [devices * tokens, width] to their senders, who sum them in the order of top-k."""
    returned = swap(results, sizes).reshape(len(plan.counts), -1, results.shape[-1])  # [devices, tokens, width]
    total = jnp.zeros(returned.shape[1:], jnp.float32)
    for device, row in zip(plan.device.T, plan.row.T, strict=True):
        total += jnp.where(row[:, None] >= 0, returned[device, row], 0)
    return total
