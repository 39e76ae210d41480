"""Moves one layer's experts from device to device, in rounds. In each, a device sends and receives at most one."""

from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from moemesh.sharding.mesh import ALL_DEVICES
from moemesh.sharding.placement import EMPTY

# The three rows of a round, each with an entry for every device. Slots count from the device's first.
SEND = 0  # the slot that the device sends
SENDER = 1  # the device that it receives from
TARGET = 2  # the slot that it receives into; -1 if it receives nothing


class _Location(NamedTuple):
    device: int
    slot: int  # counted from the device's first


class _Move(NamedTuple):
    target: _Location
    sources: list[_Location]  # any of which will do


def most_rounds(slots_per_device: int) -> int:
    """At worst each slot of a sender is wanted in each slot of some receiver, and those never share a round."""
    return slots_per_device**2


def plan_rounds(old: NDArray, new: NDArray, devices: int) -> NDArray[np.int32]:
    """The rounds [most_rounds, 3, devices] that turn one layer's row of a placement into another."""
    slots_per_device = len(old) // devices

    def locate(slot: int) -> _Location:
        return _Location(slot // slots_per_device, slot % slots_per_device)

    holders = defaultdict(list)
    for slot, expert in enumerate(old.tolist()):
        holders[expert].append(locate(slot))
    changed_slots = np.flatnonzero((old != new) & (new != EMPTY)).tolist()
    moves = [_Move(locate(slot), holders[new[slot]]) for slot in changed_slots]

    rounds = np.full((most_rounds(slots_per_device), 3, devices), -1, np.int32)
    for one_round in rounds:
        if not moves:
            break
        moves = _fill_round(one_round, moves)
    assert not moves
    return rounds


def _fill_round(one_round: NDArray[np.int32], moves: list[_Move]) -> list[_Move]:
    """Writes as many of the moves as fit into a round [3, devices], and returns the others."""
    sent: dict[int, int] = {}  # the slot that each device sends

    def is_available(source: _Location) -> bool:
        """Several devices can receive the same expert in one round."""
        return source.device not in sent or sent[source.device] == source.slot

    postponed = []
    for move in moves:
        source = next(filter(is_available, move.sources), None)
        if source is None or one_round[TARGET, move.target.device] >= 0:
            postponed.append(move)
            continue
        sent[source.device] = source.slot
        one_round[SEND, source.device] = source.slot
        one_round[SENDER, move.target.device] = source.device
        one_round[TARGET, move.target.device] = move.target.slot
    return postponed


def move_experts(stack: Array, scratch: Array, layer: Array, rounds: Array) -> tuple[Array, Array]:
    """Carries out the rounds inside `shard_map`, and returns the stack and the scratch.

    Args:
        stack: [layers, slots, ...], one array of this device's experts.
        scratch: [slots + 1, ...], room for what arrives. Its last entry takes what arrives for a `TARGET` of -1.
    """
    own_rounds = rounds[:, :, lax.axis_index(ALL_DEVICES)]  # [most_rounds, 3]
    num_rounds = (rounds[:, TARGET] >= 0).any(1).sum()

    def receive(index: Array, arrived: Array) -> Array:
        sent_slot = jnp.maximum(own_rounds[index, SEND], 0)
        expert = _pass_on(stack[layer, sent_slot], rounds[index, SENDER])
        return lax.dynamic_update_index_in_dim(arrived, expert, own_rounds[index, TARGET], 0)

    # Nothing is stored until all have arrived, since a slot may be both a source and a target.
    arrived = lax.fori_loop(0, num_rounds, receive, scratch)
    targets = jnp.sort(own_rounds[:, TARGET], descending=True)

    def store(index: Array, stack: Array) -> Array:
        corner: list[Array | int] = [layer, targets[index]]
        corner += [0] * (stack.ndim - 2)
        expert = arrived[targets[index]]
        return lax.dynamic_update_slice(stack, expert[None, None], corner)

    num_targets = (targets >= 0).sum()
    return lax.fori_loop(0, num_targets, store, stack), arrived


def _pass_on(expert: Array, senders: Array) -> Array:
    """Each device gets the expert of `senders[device]`.

    A collective's pairs of devices are fixed when it is compiled. So each expert is cut into a piece for every
    device, and those forward the pieces: any pairs, for twice the bytes.
    """
    devices = len(senders)
    bits = expert.view(f"uint{8 * expert.dtype.itemsize}").ravel()
    pieces = jnp.pad(bits, (0, -len(bits) % devices)).reshape(devices, -1)
    piece_of_each = lax.all_to_all(pieces, ALL_DEVICES, 0, 0)  # [devices, piece]: one of every device's expert
    forwarded = lax.all_to_all(piece_of_each[senders], ALL_DEVICES, 0, 0)
    return forwarded.ravel()[: len(bits)].reshape(expert.shape).view(expert.dtype)
