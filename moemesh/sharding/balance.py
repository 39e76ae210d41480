"""Plans a placement that spreads a measured load evenly over the devices. An expert's replicas share its tokens.

Each layer is planned alone. It starts from the current placement or from a greedy packing, which `local_search.py`
then improves.
"""

import heapq

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moemesh import checks
from moemesh.defaults import MAX_SLOTS
from moemesh.errors import InputError, brief
from moemesh.sharding.load_record import check_load
from moemesh.sharding.local_search import LocalSearch
from moemesh.sharding.placement import EMPTY, Placement, check_placement, slots_needed


def plan_placement(
    load: ArrayLike,
    devices: int,
    redundant_experts: int = 0,
    current: Placement | None = None,
    max_moves: int | None = None,
    *,
    groups: int = 1,
    hosts: int = 1,
) -> Placement:
    """Replicates hot experts into the spare slots, and packs all of them. No device gets two copies of one.

    Args:
        load: [moe_layers, experts], the tokens that each expert got.
        current: the placement to start from. It also fixes the number of slots.
        max_moves: the most slots of `current` to change in each layer.
        groups: the router's groups of experts. If they divide evenly among `hosts`, each stays on one host.
    """
    counts = check_load(load)
    layers, experts = counts.shape
    checks.integer("devices", devices, 1, MAX_SLOTS)
    checks.integer("redundant_experts", redundant_experts, 0, MAX_SLOTS // 2)
    if experts % checks.integer("groups", groups, 1) or devices % checks.integer("hosts", hosts, 1):
        raise InputError(f"groups={groups} must divide {experts} experts, and hosts={hosts} {devices} devices")
    if not isinstance(current, Placement | None):
        raise InputError(f"current must be a Placement, not {brief(current)}")
    if current is not None:
        check_placement(current, layers, experts, devices)
    elif max_moves is not None:
        raise InputError("max_moves needs a current placement to count from")

    budget = MAX_SLOTS if max_moves is None else checks.integer("max_moves", max_moves, 0)
    if groups % hosts:
        hosts = 1
    slots_per_device = slots_needed(experts, devices, redundant_experts) // devices

    def plan_layer(layer: int) -> NDArray:
        has_load = counts[layer].any()
        relative_load = counts[layer] / counts[layer].max() if has_load else np.ones(experts)
        if current is None:
            row = _pack_by_host(relative_load, devices, slots_per_device, groups, hosts)
        else:
            row = current.physical_to_logical[layer]
        if not has_load:
            return row
        is_allowed = _allowed_devices(row, experts, devices, groups, hosts)
        return LocalSearch(relative_load, row, is_allowed).run(budget)

    return Placement([plan_layer(layer) for layer in range(layers)])


def device_loads(load: ArrayLike, placement: Placement, devices: int) -> NDArray[np.float64]:
    """[moe_layers, devices]: the tokens that each device gets."""
    counts = check_load(load)
    layers, experts = counts.shape
    table = placement.physical_to_logical
    check_placement(placement, layers, experts, checks.integer("devices", devices, 1))

    copies = np.array([np.bincount(row[row != EMPTY]) for row in table])  # [layers, experts]
    slot_loads = np.take_along_axis(counts / copies, table, axis=1)  # [layers, slots]
    slot_loads = np.where(table == EMPTY, 0, slot_loads)
    return slot_loads.reshape(layers, devices, -1).sum(2)


def utilization(loads: NDArray) -> float:
    """Mean device load over the largest, averaged over the layers of `loads` [layers, devices] that have any."""
    peaks = loads.max(1)
    if not peaks.any():
        return 1.0
    has_load = peaks > 0
    by_layer = loads.mean(1)[has_load] / peaks[has_load]
    return float(by_layer.mean())


def _pack_by_host(load: NDArray, devices: int, slots_per_device: int, groups: int, hosts: int) -> NDArray:
    """A layer's first row [slots]. It deals whole groups to the hosts, and then each host's experts to its devices."""
    if hosts == 1:
        return _pack(load, devices, slots_per_device)

    members = np.arange(len(load)).reshape(groups, -1)  # [groups, experts in a group]
    group_loads = load[members].sum(1)
    groups_by_host = _deal(group_loads, np.ones(groups, int), hosts, groups // hosts)
    rows = []
    for own_groups in groups_by_host:
        own_experts = members[own_groups].ravel()
        row = _pack(load[own_experts], devices // hosts, slots_per_device)  # of indices into `own_experts`
        rows.append(np.where(row == EMPTY, EMPTY, own_experts[row]))
    return np.concatenate(rows)


def _pack(load: NDArray, devices: int, slots_per_device: int) -> NDArray:
    copies = _count_copies(load, devices * slots_per_device, max_copies=devices)
    return _deal(load, copies, devices, slots_per_device).ravel()


def _count_copies(load: NDArray, slots: int, max_copies: int) -> NDArray:
    """How many copies each expert gets. Each spare slot goes to the expert whose copies have the most to do."""
    experts = len(load)
    copies = np.ones(experts, int)
    hottest = sorted((-own_load, expert) for expert, own_load in enumerate(load.tolist()))  # a heap
    spare_slots = min(slots, max_copies * experts) - experts
    for _ in range(spare_slots):
        _, expert = heapq.heappop(hottest)
        copies[expert] += 1
        if copies[expert] < max_copies:
            heapq.heappush(hottest, (-load[expert] / copies[expert], expert))
    return copies


def _deal(load: NDArray, copies: NDArray, bins: int, bin_size: int) -> NDArray:
    """Deals the copies of items, heaviest first, into [bins, bin_size].

    In each turn every bin gets one copy, and the lightest bin gets the heaviest item that it lacks.
    """
    order = np.argsort(-load / copies, kind="stable")
    items = np.repeat(order, copies[order]).tolist()
    dealt = np.full((bins, bin_size), EMPTY)
    totals = np.zeros(bins)
    for turn in range(bin_size):
        waiting = np.argsort(totals, kind="stable").tolist()  # the bins, lightest first
        for item in items[turn * bins : (turn + 1) * bins]:
            # An item's copies are adjacent, so only the turn before can have dealt another.
            chosen = next(index for index in waiting if turn == 0 or dealt[index, turn - 1] != item)
            waiting.remove(chosen)
            dealt[chosen, turn] = item
            totals[chosen] += load[item] / copies[item]
    return dealt


def _allowed_devices(row: NDArray, experts: int, devices: int, groups: int, hosts: int) -> NDArray[np.bool_]:
    """[experts, devices]: whether a device is on the host that has most of the expert's group."""
    group_size = experts // groups
    used_slots = np.flatnonzero(row != EMPTY)
    slot_groups = row[used_slots] // group_size
    slot_hosts = used_slots // (len(row) // hosts)
    held = np.zeros((groups, hosts), int)
    np.add.at(held, (slot_groups, slot_hosts), 1)

    expert_hosts = held.argmax(1).repeat(group_size)  # [experts]
    device_hosts = np.arange(devices) // (devices // hosts)
    return expert_hosts[:, None] == device_hosts
