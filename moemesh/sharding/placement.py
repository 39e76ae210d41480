"""The placement: which expert each physical slot holds. The loader and the router both read it."""

import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moemesh import checks
from moemesh.defaults import MAX_SLOTS
from moemesh.errors import InputError, brief
from moemesh.files import read_json_object, write_json
from moemesh.kernels.rounding import round_up
from moemesh.type_aliases import JsonObject

EMPTY = -1  # in place of an expert, for a slot that holds none
FORMAT = "moemesh.placement"
VERSION = 1


class Placement:
    """For each MoE layer, a table from physical slot to logical expert.

    Slots are numbered device by device, and every device has the same number. An expert may fill several
    slots (replicas), and -1 leaves a slot empty.
    """

    def __init__(self, physical_to_logical: ArrayLike) -> None:
        try:
            table = np.array(physical_to_logical)
        except ValueError:
            raise InputError("a placement needs the same number of slots in every layer") from None
        if table.ndim != 2 or table.dtype.kind not in "iu":
            raise InputError(
                f"a placement is a table of integers [moe_layers, slots], not {brief(physical_to_logical)}"
            )

        checks.integer("the number of slots in a placement", table.shape[1], 0, MAX_SLOTS)
        for expert in (table.min(initial=0), table.max(initial=0)):
            checks.integer("an expert in a placement", int(expert), EMPTY, MAX_SLOTS)
        self._table = table.astype(np.int32)
        self._table.flags.writeable = False

    @property
    def physical_to_logical(self) -> NDArray[np.int32]:
        """[moe_layers, slots], read-only."""
        return self._table

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Placement":
        """Reads a file that `save` wrote."""
        content = read_json_object(Path(path).expanduser())
        return placement_from_json(content, path, cls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the placement as JSON."""
        write_json(path, {"format": FORMAT, "version": VERSION, "physical_to_logical": self._table.tolist()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and np.array_equal(self._table, other.physical_to_logical)

    def __hash__(self) -> int:
        return hash(self._table.tobytes())

    def __repr__(self) -> str:
        layers, slots = self._table.shape
        experts = self._table.max(initial=EMPTY) + 1
        replicas = np.count_nonzero(self._table[:1] != EMPTY) - experts
        return f"Placement(moe_layers={layers}, slots={slots}, experts={experts}, replicas={replicas})"


def placement_from_json(content: JsonObject, origin: object, cls: type[Placement] = Placement) -> Placement:
    """The placement that a file's content describes. Errors name `origin`."""
    if content.get("format", FORMAT) != FORMAT or "physical_to_logical" not in content:
        raise InputError(f"{origin} is not a placement: that has the key 'physical_to_logical'")
    version = content.get("version", VERSION)
    if version != VERSION:
        raise InputError(f"{origin} has version {brief(version)}; this moemesh reads version {VERSION}")

    table = content["physical_to_logical"]
    if table == []:  # a model with no MoE layers
        table = np.zeros((0, 0), np.int32)
    try:
        return cls(table)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def slots_needed(experts: int, devices: int, redundant_experts: int) -> int:
    """The slots of one layer over all devices, which each have the same number."""
    return round_up(experts + redundant_experts, devices)


def checkpoint_order(layers: int, experts: int, devices: int, redundant_experts: int = 0) -> Placement:
    """The default: runs of consecutive experts, as even as they can be, then replicas on devices that lack them."""
    slots_per_device = slots_needed(experts, devices, redundant_experts) // devices
    held = [run.tolist() for run in np.array_split(np.arange(experts), devices)]  # by each device
    candidates = itertools.cycle(range(experts))
    for _ in range(redundant_experts):
        emptiest = min(held, key=len)
        if len(emptiest) < experts:
            replica = next(expert for expert in candidates if expert not in emptiest)
            emptiest.append(replica)

    by_device = np.full((devices, slots_per_device), EMPTY, np.int32)
    for device, own_experts in enumerate(held):
        by_device[device, : len(own_experts)] = own_experts
    return Placement(np.tile(by_device.ravel(), (layers, 1)))


def check_placement(placement: Placement, layers: int, experts: int, devices: int) -> None:
    """Refuses a placement that does not fit this model and mesh."""
    table = placement.physical_to_logical
    if len(table) != layers:
        raise InputError(f"the placement has {len(table)} layers, but the model has {layers} MoE layers")
    if table.shape[1] % devices:
        raise InputError(
            f"the placement's {table.shape[1]} slots do not divide among {devices} devices; "
            "pad each device's share with -1"
        )
    for layer, row in enumerate(table):
        if (row >= experts).any():
            raise InputError(f"the placement names expert {row.max()}, but the model has only {experts}")
        missing = np.setdiff1d(np.arange(experts), row)
        if len(missing):
            raise InputError(f"the placement leaves out experts {brief(missing.tolist())} in layer {layer}")


class ReplicaLookup(NamedTuple):
    """The inverse of a placement. Expert e of a layer is in `slots[first[e] : first[e] + num_replicas[e]]`."""

    slots: NDArray[np.int32]  # [layers, slots], sorted by their experts
    first: NDArray[np.int32]  # [layers, experts]
    num_replicas: NDArray[np.int32]  # [layers, experts]


def replica_lookup(placement: Placement, experts: int) -> ReplicaLookup:
    """The tables that a router reads, in shapes that do not depend on the placement's content."""
    table = placement.physical_to_logical
    keys = np.where(table == EMPTY, experts, table)  # so that the empty slots go last
    slots = np.argsort(keys, axis=1, kind="stable")
    counts = np.array([np.bincount(row[row != EMPTY], minlength=experts) for row in table])
    first = np.cumsum(counts, axis=1) - counts
    return ReplicaLookup(slots.astype(np.int32), first.astype(np.int32), counts.astype(np.int32))
