"""Moves one layer's experts from device to device, in rounds. In each, a device sends and receives at most one.

A layer moves in *parts*, each of which leaves every expert in some slot, so that a step can run between any two.
"""

from collections import Counter
from collections.abc import Iterator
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

MOST_ROUNDS = 2  # of a part. It has one, unless a device swaps two of its own slots


class Part(NamedTuple):
    row: NDArray  # [slots]: the layer's placement afterwards
    rounds: NDArray[np.int32]  # [at most MOST_ROUNDS, 3, devices]


class _Copy(NamedTuple):
    """Both slots count over all devices."""

    source: int | None  # None empties the target
    target: int


def split_move(old: NDArray, new: NDArray, devices: int) -> Iterator[Part]:
    """The parts that turn one layer's row of a placement into another. Splitting one of them gives only itself."""
    row = old.copy()
    while (row != new).any():
        copies = _next_copies(row, new, devices)
        before = row
        row = row.copy()
        for source, target in copies:
            row[target] = EMPTY if source is None else before[source]
        yield Part(row, _as_rounds(copies, devices, len(row) // devices))


def _next_copies(row: NDArray, new: NDArray, devices: int) -> list[_Copy]:
    """Changes towards `new` that can be made at once, since no two of them share a device or an expert."""
    held = row.tolist()
    wanted = new.tolist()
    slots_per_device = len(held) // devices
    replicas = Counter(held)
    holders = {expert: slot for slot, expert in enumerate(held) if expert != EMPTY}
    wrong_slots = np.flatnonzero(row != new).tolist()
    wanted_in = {wanted[slot]: slot for slot in wrong_slots}

    def is_spare(slot: int) -> bool:
        return held[slot] == EMPTY or replicas[held[slot]] > 1

    def change_for(slot: int) -> list[_Copy]:
        """A spare slot is overwritten. An expert's only copy must reach its new place as it leaves the old one."""
        if is_spare(slot):
            return [_Copy(holders.get(wanted[slot]), slot)]
        other = wanted_in[held[slot]]
        if not is_spare(other):
            return [_Copy(slot, other), _Copy(other, slot)]
        return []  # the other slot's own change copies it there, and so makes this one spare

    copies = []
    busy_devices: set[int] = set()
    busy_experts: set[int] = set()
    for slot in wrong_slots:
        change = change_for(slot)
        slots = {end for copy in change for end in copy if end is not None}
        own_devices = {end // slots_per_device for end in slots}
        own_experts = {held[end] for end in slots} - {EMPTY}
        if busy_devices.isdisjoint(own_devices) and busy_experts.isdisjoint(own_experts):
            copies += change
            busy_devices |= own_devices
            busy_experts |= own_experts
    return copies


def _as_rounds(copies: list[_Copy], devices: int, slots_per_device: int) -> NDArray[np.int32]:
    rounds = np.full((MOST_ROUNDS, 3, devices), -1, np.int32)
    received = [0] * devices
    for source, target in copies:
        if source is None:
            continue
        sender, sent_slot = divmod(source, slots_per_device)
        receiver, target_slot = divmod(target, slots_per_device)
        one_round = rounds[received[receiver]]
        one_round[SEND, sender] = sent_slot
        one_round[SENDER, receiver] = sender
        one_round[TARGET, receiver] = target_slot
        received[receiver] += 1
    return rounds[: max(received)]


def move_experts(stack: Array, scratch: Array, layer: Array, rounds: Array) -> tuple[Array, Array]:
    """Carries out one part inside `shard_map`, and returns the stack and the scratch.

    Args:
        stack: [layers, slots, ...], one array of this device's experts.
        scratch: [MOST_ROUNDS, ...], room for what arrives in each round.
        rounds: [MOST_ROUNDS, 3, devices], padded with -1.
    """
    own_rounds = rounds[:, :, lax.axis_index(ALL_DEVICES)]  # [MOST_ROUNDS, 3]
    num_rounds = (rounds[:, TARGET] >= 0).any(1).sum()

    def receive(index: Array, arrived: Array) -> Array:
        sent_slot = jnp.maximum(own_rounds[index, SEND], 0)
        expert = _pass_on(stack[layer, sent_slot], rounds[index, SENDER])
        return lax.dynamic_update_index_in_dim(arrived, expert, index, 0)

    # Nothing is stored until all have arrived, since a slot may be both a source and a target.
    arrived = lax.fori_loop(0, num_rounds, receive, scratch)
    targets = own_rounds[:, TARGET]

    def store(index: Array, stack: Array) -> Array:
        corner: list[Array | int] = [layer, targets[index]]
        corner += [0] * (stack.ndim - 2)
        return lax.dynamic_update_slice(stack, arrived[index][None, None], corner)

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
