"""One all-to-all for any number of arrays, of any types. It runs inside `shard_map`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels.exchange import pack, unpack
from moemesh.sharding.mesh import ALL_DEVICES

type Unpack = Callable[[Array, Sequence[Array]], list[Array]]  # as `unpack`


@dataclass(frozen=True)
class Peers:
    """The devices that share a collective with this one: `count` of them with itself, `stride` apart."""

    count: int
    stride: int = 1

    @property
    def groups(self) -> list[list[int]]:
        """The peers of all devices."""
        devices = np.arange(lax.axis_size(ALL_DEVICES)).reshape(-1, self.count, self.stride)
        return devices.swapaxes(1, 2).reshape(-1, self.count).tolist()

    @property
    def own_index(self) -> Array:
        return lax.axis_index(ALL_DEVICES) // self.stride % self.count


ALONE = Peers(1)


class Sizes(NamedTuple):
    """The rows in use, int32 [peers]: of the buffer for each peer, and of the buffer from each."""

    sent: Array
    received: Array

    def reversed(self) -> "Sizes":
        return Sizes(self.received, self.sent)


def has_ragged_collective(device: Any) -> bool:
    return device.platform != "cpu"


def swap(arrays: Any, peers: Peers, sizes: Sizes | None = None) -> Any:
    """Each array [peers * rows, ...] is a buffer for each peer, and becomes a buffer from each.

    With `sizes` only the rows in use travel, and the others arrive as zeros.
    """
    return send(arrays, sizes, None, peers, ALONE, unpack)[0]


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def send(
    arrays: Any, sizes: Sizes | None, meanwhile: Any, peers: Peers, neighbours: Peers, unpacking: Unpack
) -> tuple[Any, Any]:
    """`swap`, after which each device copies what it got to its `neighbours`.

    Returns:
        The arrays [neighbours * peers * rows, ...], as `unpacking` reads them; and `meanwhile`, which is made due
        when the swap ends, so that XLA computes it while the swap is under way.
    """
    leaves, structure = jax.tree.flatten(arrays)
    words = _all_to_all(pack(leaves), peers, sizes)
    if meanwhile is not None:
        words, meanwhile = lax.optimization_barrier((words, meanwhile))
    if neighbours != ALONE:
        words = lax.all_gather(words, ALL_DEVICES, axis_index_groups=neighbours.groups, tiled=True)
    return jax.tree.unflatten(structure, unpacking(words, leaves)), meanwhile


def _send_forward(arrays: Any, sizes: Sizes | None, *others: Any) -> tuple[tuple[Any, Any], Sizes | None]:
    return send(arrays, sizes, *others), sizes


def _send_back(peers: Peers, neighbours: Peers, _: Unpack, sizes: Sizes | None, gradients: Any) -> tuple[Any, ...]:
    """Words have no gradient, so the packing cannot be differentiated as it stands."""

    def sum_copies(gradient: Array) -> Array:
        copies = swap(gradient, neighbours).reshape(neighbours.count, -1, *gradient.shape[1:])
        return copies.sum(0)

    of_arrays, of_meanwhile = gradients
    floats = jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, of_arrays)
    if neighbours != ALONE:
        floats = jax.tree.map(sum_copies, floats)
    return swap(floats, peers, sizes and sizes.reversed()), None, of_meanwhile


send.defvjp(_send_forward, _send_back)


def _all_to_all(buffers: Array, peers: Peers, sizes: Sizes | None) -> Array:
    if sizes is None:
        return lax.all_to_all(buffers, ALL_DEVICES, 0, 0, axis_index_groups=peers.groups, tiled=True)
    rows = len(buffers) // peers.count
    read_from = rows * jnp.arange(peers.count)
    written_at = jnp.full(peers.count, rows * peers.own_index)
    return lax.ragged_all_to_all(
        buffers,
        jnp.zeros_like(buffers),
        read_from,
        sizes.sent,
        written_at,
        sizes.received,
        axis_name=ALL_DEVICES,
        axis_index_groups=peers.groups,
    )
