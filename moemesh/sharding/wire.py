"""One all-to-all for any number of arrays, of any types. It runs inside `shard_map`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels.exchange import pack, unpack
from moemesh.sharding.mesh import ALL_DEVICES
from moemesh.type_aliases import PyTree

type Unpack = Callable[[Array, Sequence[Array]], list[Array]]  # has the signature of `unpack`


@dataclass(frozen=True)
class Peers:
    """The devices that share a collective with this one: `count` of them with itself, `stride` apart."""

    count: int
    stride: int = 1

    @property
    def groups(self) -> list[list[int]]:
        """All devices, divided into groups of peers."""
        devices = np.arange(lax.axis_size(ALL_DEVICES)).reshape(-1, self.count, self.stride)
        return devices.swapaxes(1, 2).reshape(-1, self.count).tolist()

    @property
    def own_index(self) -> Array:
        """This device's index among its peers."""
        return lax.axis_index(ALL_DEVICES) // self.stride % self.count


ALONE = Peers(1)


class Sizes(NamedTuple):
    """The rows in use in each buffer of a ragged all-to-all."""

    sent: Array  # int32 [peers]: in the buffer for each peer
    received: Array  # int32 [peers]: in the buffer from each peer


def reverse(sizes: Sizes | None) -> Sizes | None:
    """The sizes for the way back."""
    if sizes is None:
        return None
    return Sizes(sent=sizes.received, received=sizes.sent)


def has_ragged_collective(device: jax.Device) -> bool:
    return device.platform != "cpu"


def swap[Arrays](arrays: Arrays, peers: Peers, sizes: Sizes | None = None) -> Arrays:
    """The all-to-all. Each array [peers * rows, ...] of a tree is a buffer for each peer, and becomes one from each.

    With `sizes` only the rows in use travel, and the others arrive as zeros.
    """
    arrived, _ = send(arrays, sizes, None, peers, ALONE, unpack)
    return arrived


@partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def send(
    arrays: PyTree, sizes: Sizes | None, meanwhile: PyTree, peers: Peers, neighbours: Peers, unpack_words: Unpack
) -> tuple[PyTree, PyTree]:
    """`swap`, after which each device copies what it got to its `neighbours`.

    Returns:
        The arrays [neighbours * peers * rows, ...], as `unpack_words` reads them; and `meanwhile`, which is made due
        when the swap ends, so that XLA computes it while the swap is under way.
    """
    leaves, structure = jax.tree.flatten(arrays)
    words = _all_to_all(pack(leaves), peers, sizes)
    if meanwhile is not None:
        words, meanwhile = lax.optimization_barrier((words, meanwhile))
    if neighbours != ALONE:
        words = lax.all_gather(words, ALL_DEVICES, axis_index_groups=neighbours.groups, tiled=True)
    arrived = jax.tree.unflatten(structure, unpack_words(words, leaves))
    return arrived, meanwhile


def _send_forward(
    arrays: PyTree, sizes: Sizes | None, meanwhile: PyTree, peers: Peers, neighbours: Peers, unpack_words: Unpack
) -> tuple[tuple[PyTree, PyTree], Sizes | None]:
    return send(arrays, sizes, meanwhile, peers, neighbours, unpack_words), sizes


def _send_backward(
    peers: Peers, neighbours: Peers, _: Unpack, sizes: Sizes | None, gradients: tuple[PyTree, PyTree]
) -> tuple[PyTree, None, PyTree]:
    """Sends the gradients the opposite way. Words have no gradient, so JAX cannot derive this from the packing."""

    def drop_if_of_integers(gradient: Array) -> Array | None:
        return None if gradient.dtype == jax.dtypes.float0 else gradient

    def sum_copies(gradient: Array) -> Array:
        copies = swap(gradient, neighbours).reshape(neighbours.count, -1, *gradient.shape[1:])
        return copies.sum(0)

    of_arrays, of_meanwhile = gradients
    of_floats = jax.tree.map(drop_if_of_integers, of_arrays)
    if neighbours != ALONE:
        of_floats = jax.tree.map(sum_copies, of_floats)
    return swap(of_floats, peers, reverse(sizes)), None, of_meanwhile


send.defvjp(_send_forward, _send_backward)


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
