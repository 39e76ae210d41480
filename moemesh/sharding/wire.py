"""One all-to-all for any number of arrays, of any types. It runs inside `shard_map`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.sharding.mesh import ALL_DEVICES


class Sizes(NamedTuple):
    """The rows in use, int32 [devices]: of the buffer for each device, and of the buffer from each."""

    sent: Array
    received: Array


def has_ragged_collective(device: Any) -> bool:
    return device.platform != "cpu"


@jax.custom_vjp
def swap(arrays: Any, sizes: Sizes | None) -> Any:
    """Each array [devices * rows, ...] is a buffer for each device, and becomes a buffer from each.

    With `sizes` only the rows in use travel, and the others arrive as zeros.
    """
    leaves, structure = jax.tree.flatten(arrays)
    word = jnp.dtype(f"uint{8 * min(leaf.dtype.itemsize for leaf in leaves)}")
    parts = [leaf.reshape(len(leaf), -1).view(word) for leaf in leaves]
    arrived = _all_to_all(jnp.concatenate(parts, axis=1), sizes)
    parts = jnp.split(arrived, np.cumsum([part.shape[1] for part in parts[:-1]], dtype=int), axis=1)
    return jax.tree.unflatten(structure, [p.view(x.dtype).reshape(x.shape) for p, x in zip(parts, leaves, strict=True)])


def _swap_back(sizes: Sizes | None, gradients: Any) -> tuple[Any, None]:
    """Words have no gradient, so the packing cannot be differentiated as it stands."""
    leaves, structure = jax.tree.flatten(gradients)
    floats = [None if leaf.dtype == jax.dtypes.float0 else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, swap(floats, sizes and Sizes(sizes.received, sizes.sent))), None


swap.defvjp(lambda arrays, sizes: (swap(arrays, sizes), sizes), _swap_back)


def _all_to_all(buffers: Array, sizes: Sizes | None) -> Array:
    if sizes is None:
        return lax.all_to_all(buffers, ALL_DEVICES, 0, 0, tiled=True)
    devices = len(sizes.sent)
    rows = len(buffers) // devices
    read_from, written_at = rows * jnp.arange(devices), jnp.full(devices, rows * lax.axis_index(ALL_DEVICES))
    return lax.ragged_all_to_all(
        buffers, jnp.zeros_like(buffers), read_from, sizes.sent, written_at, sizes.received, axis_name=ALL_DEVICES
    )
