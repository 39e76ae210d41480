"""Fills a model's weights, reading for each device only what it holds."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from moemesh.convert.matching import Binding
from moemesh.convert.shards import Reader, group_reads, plan_reads, run_reads
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer, PlacementTable
from moemesh.progress import bar_class
from moemesh.sharding.mesh import MeshShape, put
from moemesh.sharding.placement import EMPTY, Placement, replica_lookup

WINDOW_BYTES = 2**30  # reading runs ahead of the devices by this much, plus the shards in hand
ALIGNMENT = 64  # at which a CPU device adopts NumPy's memory without a copy

type Holders = dict[tuple[int, ...], list[Any]]  # the devices that hold each shard, by its number along each axis


@dataclass(frozen=True)
class Shards:
    """Shards of one weight, in host memory."""

    binding: Binding
    holders: Holders
    arrays: list[np.ndarray]
    reads: list[Future[int]]  # that fill them

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def held_experts(mesh: Mesh, placement: Placement) -> list[set[int]]:
    """For each MoE layer, the experts on this process's devices."""
    table = placement.physical_to_logical
    is_own = [device in mesh.local_devices for device in mesh.devices.flat]
    return [set(row.reshape(mesh.size, -1)[is_own].ravel().tolist()) - {EMPTY} for row in table]


def load_weights(
    model: Decoder,
    bindings: list[Binding],
    reader: Reader,
    mesh: Mesh,
    placement: Placement,
    progress: bool | None = None,
) -> list[int]:
    """Replaces the model's abstract arrays. Returns the bytes of routed experts read here for each device."""
    shape = model.target.mesh
    expert_bytes = dict.fromkeys(mesh.devices.flat, 0)
    buffers = [binding.weight.buffer for binding in bindings]
    total = sum(buffer.shard_bytes(shape) * sum(map(len, _jobs_of(buffer, mesh, shape))) for buffer in buffers)

    def counted() -> Iterator[Shards]:
        for shards in read_shards(model, bindings, reader, mesh, placement, on_read=bar.update):
            for first, *_ in shards.holders.values() if shards.binding.experts else ():
                expert_bytes[first] += sum(read.result() for read in shards.reads)
            yield shards

    with bar_class(progress)(desc="Loading weights", total=total, unit="B", unit_scale=True) as bar:
        place_shards(model, counted(), mesh)
    set_placement(model, mesh, placement)
    return list(expert_bytes.values())


def read_shards(
    model: Decoder,
    bindings: list[Binding],
    reader: Reader,
    mesh: Mesh,
    placement: Placement,
    *,
    only: Set[str] | None = None,
    on_read: Callable[[float], object] = float,
) -> Iterator[Shards]:
    """This process's shards, weight by weight. With `only`, all other tensors keep the values that they have."""
    shape = model.target.mesh
    window = deque[Shards]()

    def start(binding: Binding, holders: Holders, is_whole: bool) -> Shards:
        buffer = binding.weight.buffer
        arrays = [_aligned_zeros(buffer.shard_shape(shape), buffer.dtype) for _ in holders]
        if not is_whole:
            present = {shard.device: shard.data for shard in binding.weight.get_value().addressable_shards}
            for array, devices in zip(arrays, holders.values(), strict=True):
                array[...] = present[devices[0]]
        reads = (plan_reads(binding, i, array, shape, placement) for i, array in zip(holders, arrays, strict=True))
        groups = group_reads(read for read in itertools.chain(*reads) if only is None or read.name in only)
        return Shards(binding, holders, arrays, [pool.submit(run_reads, reader, group) for group in groups])

    def finish(shards: Shards) -> Shards:
        for read in shards.reads:
            read.result()
            on_read(shards.nbytes / len(shards.reads))
        return shards

    pool = ThreadPoolExecutor(reader.concurrency)
    try:
        for binding in bindings:
            is_whole = only is None or all(name in only for name in binding.names())
            for holders in _jobs_of(binding.weight.buffer, mesh, shape):
                while sum(shards.nbytes for shards in window) > WINDOW_BYTES:
                    yield finish(window.popleft())
                window.append(start(binding, holders, is_whole))
        while window:
            yield finish(window.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def place_shards(model: Decoder, read: Iterable[Shards], mesh: Mesh) -> None:
    """Each weight lets go of its old array first, so the devices never hold both."""
    for _, group in itertools.groupby(read, key=lambda shards: id(shards.binding)):
        placed: list[jax.Array] = []
        for shards in group:
            weight = shards.binding.weight
            weight.set_value(weight.buffer.abstract(model.target.mesh))
            for array, devices in zip(shards.arrays, shards.holders.values(), strict=True):
                placed += jax.block_until_ready([jax.device_put(array, device) for device in devices])
        sharding = NamedSharding(mesh, weight.buffer.spec)
        weight.set_value(jax.make_array_from_single_device_arrays(weight.shape, sharding, placed))


def set_placement(model: Decoder, mesh: Mesh, placement: Placement) -> None:
    """Tells the routers where the experts are."""
    tables = [table for _, table in nnx.iter_graph(model) if isinstance(table, PlacementTable)]
    if tables:
        lookup = replica_lookup(placement, model.moe_shape[1])
        for table in tables:
            table.set_value(put(lookup[table.index], NamedSharding(mesh, table.buffer.spec)))


def _jobs_of(buffer: Buffer, mesh: Mesh, shape: MeshShape) -> list[Holders]:
    """This process's shards. Those that differ only in their columns come from the same rows, so go together."""
    jobs: dict[tuple[int, ...], Holders] = defaultdict(lambda: defaultdict(list))
    sizes = buffer.shard_shape(shape)
    holdings = NamedSharding(mesh, buffer.spec).addressable_devices_indices_map(buffer.abstract(shape).shape)
    for device, slices in holdings.items():
        assert slices is not None
        index = tuple((part.start or 0) // size for part, size in zip(slices, sizes, strict=True))
        jobs[index[:2]][index].append(device)
    return list(jobs.values())


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
