"""Fills a model's weights, reading for each device only what it holds."""

import math
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from moemesh.convert.matching import Binding
from moemesh.convert.shards import Reader, plan_reads
from moemesh.model.decoder import Decoder
from moemesh.model.weights import Buffer, PlacementTable
from moemesh.progress import bar_class
from moemesh.sharding.mesh import MeshShape
from moemesh.sharding.placement import Placement, replica_lookup

READ_THREADS = 8
WINDOW_BYTES = 2**30  # reading runs ahead of the devices by this much, plus the shard in hand
ALIGNMENT = 64  # at which a CPU device adopts NumPy's memory without a copy


@dataclass(frozen=True)
class _Shard:
    """A shard in host memory while its reads run."""

    binding: Binding
    devices: list[Any]  # all that hold this same shard
    array: np.ndarray
    reads: list[Future[int]]


def load_weights(
    model: Decoder,
    bindings: list[Binding],
    reader: Reader,
    mesh: Mesh,
    placement: Placement,
    progress: bool | None = None,
) -> list[int]:
    """Replaces the model's abstract arrays. Returns the bytes of routed experts read for each device."""
    shape = model.target.mesh
    jobs = [(b, *shard) for b in bindings for shard in _distinct_shards(b.weight.buffer, mesh, shape).items()]
    placed: dict[int, list[jax.Array]] = defaultdict(list)
    expert_bytes = dict.fromkeys(mesh.devices.flat, 0)
    window: deque[_Shard] = deque()
    total = sum(binding.weight.buffer.shard_bytes(shape) for binding, _, _ in jobs)
    bar = bar_class(progress)(desc="Loading weights", total=total, unit="B", unit_scale=True)

    def place_oldest() -> None:
        shard = window.popleft()
        bytes_read = 0
        for read in shard.reads:
            bytes_read += read.result()
            bar.update(shard.array.nbytes / len(shard.reads))
        if shard.binding.experts is not None:
            expert_bytes[shard.devices[0]] += bytes_read
        copies = [jax.device_put(shard.array, device) for device in shard.devices]
        placed[id(shard.binding)] += jax.block_until_ready(copies)

    pool = ThreadPoolExecutor(READ_THREADS)
    try:
        for binding, index, devices in jobs:
            while sum(shard.array.nbytes for shard in window) > WINDOW_BYTES:
                place_oldest()
            array = _aligned_zeros(binding.weight.buffer.shard_shape(shape), binding.weight.buffer.dtype)
            reads = [pool.submit(read.run, reader) for read in plan_reads(binding, index, array, shape, placement)]
            window.append(_Shard(binding, devices, array, reads))
        while window:
            place_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
        bar.close()

    for binding in bindings:
        weight, sharding = binding.weight, NamedSharding(mesh, binding.weight.buffer.spec)
        weight.set_value(jax.make_array_from_single_device_arrays(weight.shape, sharding, placed[id(binding)]))
    set_placement(model, mesh, placement)
    return list(expert_bytes.values())


def set_placement(model: Decoder, mesh: Mesh, placement: Placement) -> None:
    """Tells the routers where the experts are."""
    tables = [table for _, table in nnx.iter_graph(model) if isinstance(table, PlacementTable)]
    if tables:
        lookup = replica_lookup(placement, model.moe_shape[1])
        for table in tables:
            table.set_value(jax.device_put(lookup[table.index], NamedSharding(mesh, table.buffer.spec)))


def _distinct_shards(buffer: Buffer, mesh: Mesh, shape: MeshShape) -> dict[tuple[int, ...], list[Any]]:
    """The devices that hold each shard, by the shard's number along each axis."""
    shards = defaultdict(list)
    sizes = buffer.shard_shape(shape)
    holdings = NamedSharding(mesh, buffer.spec).addressable_devices_indices_map(buffer.abstract(shape).shape)
    for device, slices in holdings.items():
        assert slices is not None
        shards[tuple((part.start or 0) // size for part, size in zip(slices, sizes, strict=True))].append(device)
    return shards


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
