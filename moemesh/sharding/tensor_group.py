"""The collectives of a tensor group, whose devices have the same tokens. They run inside `shard_map`.

A device's *part* is its term of a sum. Its *share* is its slice of an array that the group divides along an axis.
Each collective travels in `dtype`, and returns the type that it was given. A group of one rounds nothing.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.sharding.mesh import TENSOR


def sum_parts(part: Array, dtype: DTypeLike) -> Array:
    """The sum of all devices' parts."""
    if lax.axis_size(TENSOR) == 1:
        return part
    return lax.psum(part.astype(dtype), TENSOR).astype(part.dtype)


def join_shares(share: Array, length: int, dtype: DTypeLike, axis: int = 0) -> Array:
    """All devices' shares side by side along an axis, cut to `length`."""
    if lax.axis_size(TENSOR) > 1:
        share = lax.all_gather(share.astype(dtype), TENSOR, axis=axis, tiled=True).astype(share.dtype)
    return lax.slice_in_dim(share, 0, length, axis=axis)


def share_as_part(share: Array, length: int, axis: int = 0) -> Array:
    """The share in its place among zeros, so that `sum_parts` joins the shares along with other parts."""
    tp = lax.axis_size(TENSOR)
    if tp > 1:
        repeats = [1] * share.ndim
        repeats[axis] = tp
        copies = jnp.tile(share, repeats)
        index = lax.broadcasted_iota(jnp.int32, copies.shape, axis)
        owner = lax.div(index, share.shape[axis])
        share = jnp.where(owner == lax.axis_index(TENSOR), copies, 0)
    return lax.slice_in_dim(share, 0, length, axis=axis)


def sum_parts_and_shares(part: Array, share: Array, dtype: DTypeLike, axis: int = 0) -> Array:
    """`sum_parts` plus `join_shares`, in one collective.

    A GPU sends half as much by adding them first. The order of a token's sum then depends on whose share it is in,
    and so on its place in the batch.
    """
    placed = share_as_part(share, part.shape[axis], axis)
    if lax.axis_size(TENSOR) == 1:
        return placed + part

    def side_by_side() -> Array:
        shares, parts = sum_parts(jnp.stack([placed, part]), dtype)
        return shares + parts

    def added_first() -> Array:
        return sum_parts(placed + part, dtype)

    return lax.platform_dependent(cpu=side_by_side, default=added_first)


def columns_to_share(columns: Array, width: int, dtype: DTypeLike) -> Array:
    """From this device's columns of all tokens [tokens, columns] to all `width` columns of its share of them."""
    tp = lax.axis_size(TENSOR)
    if tp == 1:
        return columns
    padded = jnp.pad(columns.astype(dtype), ((0, -len(columns) % tp), (0, 0)))
    pieces = lax.all_to_all(padded.reshape(tp, -1, columns.shape[1]), TENSOR, 0, 0)  # [tp, share, columns]
    share = pieces.swapaxes(0, 1).reshape(pieces.shape[1], -1)  # [share, tp * columns]
    return share[:, :width].astype(columns.dtype)
