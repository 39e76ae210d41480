"""Fills a model's weights, reading for each device only what it holds."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from moemesh.convert.matching import Binding
from moemesh.convert.shard_memory import aligned_zeros, device_zeros
from moemesh.convert.shards import Read, Reader, group_reads, plan_reads, run_task, tasks_of
from moemesh.model.decoder import LayeredModel
from moemesh.model.weights import Buffer, PlacementTable, Target
from moemesh.progress import bar_class
from moemesh.sharding.mesh import MeshShape, note_as_owned, put
from moemesh.sharding.placement import EMPTY, Placement, replica_lookup

WINDOW_BYTES = 2**30  # reading runs ahead of the devices by this much, plus the shards in hand
LARGE_SHARD_BYTES = 2**22  # a smaller one is copied sooner than a program to allocate it is compiled

type ShardIndex = tuple[int, ...]  # a shard's number along each axis
type ShardDevices = dict[ShardIndex, list[jax.Device]]  # the devices that hold each shard


@dataclass(frozen=True)
class Shards:
    """Some shards of one weight, in host memory."""

    binding: Binding
    devices: ShardDevices
    arrays: list[np.ndarray]  # one for each shard in `devices`
    in_place: jax.Array | None  # the device's own array, if the only one of `arrays` is a view of it
    reads: list[Future[int]]  # that fill the arrays; each gives the number of bytes that it read
    shares_reads: bool  # whether the shards before these had the same reads

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def held_experts(mesh: Mesh, placement: Placement) -> list[set[int]]:
    """For each MoE layer, the experts on this process's devices."""
    is_local = [device in mesh.local_devices for device in mesh.devices.flat]
    held = []
    for layer in placement.physical_to_logical:
        by_device = layer.reshape(mesh.size, -1)  # [devices, slots on each]
        local_experts = by_device[is_local].ravel().tolist()
        held.append(set(local_experts) - {EMPTY})
    return held


def load_weights(
    model: LayeredModel,
    bindings: list[Binding],
    reader: Reader,
    mesh: Mesh,
    placement: Placement,
    progress: bool | None = None,
) -> list[int]:
    """Replaces the model's abstract arrays. Returns the bytes of routed experts read here for each device."""
    expert_bytes = dict.fromkeys(mesh.devices.flat, 0)

    def counting_expert_bytes(all_shards: Iterable[Shards]) -> Iterator[Shards]:
        for shards in all_shards:
            if shards.binding.experts and not shards.shares_reads:
                for devices in shards.devices.values():
                    expert_bytes[devices[0]] += sum(read.result() for read in shards.reads)
            yield shards

    total = sum(_local_bytes(binding.weight.buffer, mesh, model.target.mesh) for binding in bindings)
    with bar_class(progress)(desc="Loading weights", total=total, unit="B", unit_scale=True) as bar:
        all_shards = read_shards(model, bindings, reader, mesh, placement, on_read=bar.update)
        place_shards(model, counting_expert_bytes(all_shards), mesh)
    set_placement(model, mesh, placement)
    return list(expert_bytes.values())


def read_shards(
    model: LayeredModel,
    bindings: list[Binding],
    reader: Reader,
    mesh: Mesh,
    placement: Placement,
    *,
    only: Set[str] | None = None,
    on_read: Callable[[float], object] | None = None,
) -> Iterator[Shards]:
    """Reads this process's shards, weight by weight, in threads that run ahead of the caller.

    Args:
        only: the tensors to read. All others keep the values that they have on the devices.
        on_read: is told how many more bytes of shards are filled.
    """
    shape = model.target.mesh
    pool = ThreadPoolExecutor(reader.concurrency)

    def start_reading(siblings: list[Binding], devices: ShardDevices, is_replaced_whole: bool) -> Iterator[Shards]:
        arrays_of_weights = []
        reads: list[Read] = []
        for binding in siblings:
            arrays, in_place = _shard_arrays(binding, devices, model.target, keeps_values=not is_replaced_whole)
            arrays_of_weights.append((arrays, in_place))
            for index, array in zip(devices, arrays, strict=True):
                reads += plan_reads(binding, index, array, shape, placement)

        if only is not None:
            reads = [read for read in reads if read.name in only]
        futures = [pool.submit(run_task, reader, task) for task in tasks_of(group_reads(reads), reader.concurrency)]
        for binding, (arrays, in_place) in zip(siblings, arrays_of_weights, strict=True):
            yield Shards(binding, devices, arrays, in_place, futures, shares_reads=binding is not siblings[0])

    def wait_for(shards: Shards) -> Shards:
        for read in shards.reads:
            read.result()
            if on_read is not None:
                on_read(shards.nbytes / len(shards.reads))
        return shards

    in_flight = deque[Shards]()
    try:
        for siblings in _read_together(bindings):
            is_replaced_whole = only is None or all(name in only for name in siblings[0].names())
            for devices in _shard_groups(siblings[0].weight.buffer, mesh, shape):
                while sum(shards.nbytes for shards in in_flight) > WINDOW_BYTES:
                    yield wait_for(in_flight.popleft())
                in_flight.extend(start_reading(siblings, devices, is_replaced_whole))
        while in_flight:
            yield wait_for(in_flight.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def place_shards(model: LayeredModel, all_shards: Iterable[Shards], mesh: Mesh) -> None:
    """Puts shards on their devices. Each weight lets go of its old array first, so the devices never hold both."""
    placed: dict[int, list[jax.Array]] = defaultdict(list)  # for each weight that is under way
    for shards in all_shards:
        weight = shards.binding.weight
        weight.set_value(weight.buffer.abstract(model.target.mesh))
        on_devices = placed[id(weight)]
        if shards.in_place is not None:
            on_devices.append(shards.in_place)
        else:
            for array, devices in zip(shards.arrays, shards.devices.values(), strict=True):
                on_devices += jax.block_until_ready([jax.device_put(array, device) for device in devices])

        if len(on_devices) == len(mesh.local_devices):
            sharding = NamedSharding(mesh, weight.buffer.spec)
            weight.set_value(jax.make_array_from_single_device_arrays(weight.shape, sharding, placed.pop(id(weight))))
            if shards.in_place is not None:
                note_as_owned(weight.get_value())


def set_placement(model: LayeredModel, mesh: Mesh, placement: Placement) -> None:
    """Tells the routers where the experts are."""
    if model.moe is None:
        return
    tables = [node for _, node in nnx.iter_graph(model.moe.router) if isinstance(node, PlacementTable)]
    _, experts = model.moe_shape
    lookup = replica_lookup(placement, experts)
    for table in tables:
        sharding = NamedSharding(mesh, table.buffer.spec)
        table.set_value(put(lookup[table.index], sharding))


def _read_together(bindings: list[Binding]) -> list[list[Binding]]:
    """Groups the weights whose values lie between each other's in the same tensors. Any other weight is alone."""
    groups: dict[Hashable, list[Binding]] = defaultdict(list)
    for binding in bindings:
        source = binding.source
        is_mixed = source.interleaved or source.transposed
        key = (source.name, binding.weight.origin.layers, binding.weight.buffer) if is_mixed else id(binding)
        groups[key].append(binding)
    return list(groups.values())


def _shard_groups(buffer: Buffer, mesh: Mesh, shape: MeshShape) -> list[ShardDevices]:
    """This process's shards. Those that differ only in their columns come from the same rows, so are one group."""
    shard_shape = buffer.shard_shape(shape)
    sharding = NamedSharding(mesh, buffer.spec)
    slices_of_device = sharding.addressable_devices_indices_map(buffer.abstract(shape).shape)

    groups: dict[tuple[int, ...], ShardDevices] = defaultdict(lambda: defaultdict(list))
    for device, slices in slices_of_device.items():
        assert slices is not None
        starts = [0 if part.start is None else part.start for part in slices]
        index = tuple(start // size for start, size in zip(starts, shard_shape, strict=True))
        layers_and_rows = index[:2]  # for experts, the layers and the slots
        groups[layers_and_rows][index].append(device)
    return list(groups.values())


def _local_bytes(buffer: Buffer, mesh: Mesh, shape: MeshShape) -> int:
    """The size of the different shards that this process holds."""
    shards = sum(len(group) for group in _shard_groups(buffer, mesh, shape))
    return shards * buffer.shard_bytes(shape)


def _shard_arrays(
    binding: Binding, devices: ShardDevices, target: Target, *, keeps_values: bool
) -> tuple[list[np.ndarray], jax.Array | None]:
    """An array for each shard: zeros, or its present values, of which an update then replaces only some.

    A large shard of experts that a rebalance may move is read into its CPU device's own array, which is returned too.
    """
    buffer = binding.weight.buffer
    shard_shape = buffer.shard_shape(target.mesh)
    first_device, *other_devices = itertools.chain(*devices.values())
    may_move = binding.experts is not None and target.mesh.devices > 1 and not other_devices
    if may_move and first_device.platform == "cpu" and buffer.shard_bytes(target.mesh) >= LARGE_SHARD_BYTES:
        view, in_place = device_zeros(shard_shape, buffer.dtype, first_device, target.kernels.attention)
        arrays = [view]
    else:
        in_place = None
        arrays = [aligned_zeros(shard_shape, buffer.dtype) for _ in devices]

    if keeps_values:
        on_device = {shard.device: shard.data for shard in binding.weight.get_value().addressable_shards}
        for array, holders in zip(arrays, devices.values(), strict=True):
            array[...] = on_device[holders[0]]
    return arrays, in_place
