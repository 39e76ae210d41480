"""Moves one layer's experts from device to device, in rounds. In each, a device sends and receives at most one."""

from collections import defaultdict
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from moemesh.sharding.mesh import ALL_DEVICES
from moemesh.sharding.placement import EMPTY

SEND, SENDER, TARGET = range(3)  # the slot that a device sends; the device that it receives from; and into which slot


def most_rounds(slots_per_device: int) -> int:
    """At worst each slot of a sender is wanted in each slot of some receiver, and those never share a round."""
    return slots_per_device**2


def plan_rounds(old: NDArray, new: NDArray, devices: int) -> NDArray[np.int32]:
    """[most_rounds, 3, devices], from two rows of a placement. A `TARGET` of -1 receives nothing."""
    each = len(old) // devices
    rounds = np.full((most_rounds(each), 3, devices), -1, np.int32)
    holders = defaultdict(list)
    for slot, expert in enumerate(old.tolist()):
        holders[expert].append(divmod(slot, each))
    wanted = [(slot, holders[new[slot]]) for slot in np.flatnonzero((old != new) & (new != EMPTY)).tolist()]
    for turn in rounds:
        if not wanted:
            break
        sent = dict[int, int]()
        later = []
        for slot, sources in wanted:
            # Several devices can receive the same expert in one round.
            offer = next(((sender, own) for sender, own in sources if sent.get(sender, own) == own), None)
            if offer is None or turn[TARGET, slot // each] >= 0:
                later.append((slot, sources))
                continue
            sent[offer[0]] = turn[SEND, offer[0]] = offer[1]
            turn[SENDER:, slot // each] = offer[0], slot % each
        wanted = later
    assert not wanted
    return rounds


def move_experts(stack: Array, scratch: Array, layer: Array, rounds: Array) -> tuple[Array, Array]:
    """Runs inside `shard_map`, on a stack [layers, slots, ...] and room for what arrives, [slots + 1, ...]."""
    own = rounds[:, :, lax.axis_index(ALL_DEVICES)]
    count = (rounds[:, TARGET] >= 0).any(1).sum()

    def receive(turn: Array, arrived: Array) -> Array:
        expert = _pass_on(stack[layer, jnp.maximum(own[turn, SEND], 0)], rounds[turn, SENDER])
        return lax.dynamic_update_index_in_dim(arrived, expert, own[turn, TARGET], 0)

    # Nothing is stored until all have arrived, since a slot may be both a source and a target.
    arrived = lax.fori_loop(0, count, receive, scratch)
    targets = jnp.sort(own[:, TARGET], descending=True)

    def store(index: Array, stack: Array) -> Array:
        corner: Any = layer, targets[index], *[0] * (stack.ndim - 2)
        return lax.dynamic_update_slice(stack, arrived[targets[index]][None, None], corner)

    return lax.fori_loop(0, (targets >= 0).sum(), store, stack), arrived


def _pass_on(expert: Array, senders: Array) -> Array:
    """Each device gets the expert of `senders[device]`.

    A collective's pairs of devices are fixed when it is compiled. So each expert is cut into a piece for every
    device, and those forward the pieces: any pairs, for twice the bytes.
    """
    bits = expert.view(f"uint{8 * expert.dtype.itemsize}").ravel()
    pieces = jnp.pad(bits, (0, -len(bits) % len(senders))).reshape(len(senders), -1)
    forwarded = lax.all_to_all(lax.all_to_all(pieces, ALL_DEVICES, 0, 0)[senders], ALL_DEVICES, 0, 0)
    return forwarded.ravel()[: len(bits)].reshape(expert.shape).view(expert.dtype)
