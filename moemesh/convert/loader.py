"""Fills a model's weights, reading for each device only what it holds."""

import itertools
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
class _Job:
    """Shards of one weight, in host memory while their reads run."""

    binding: Binding
    holders: Holders
    arrays: list[np.ndarray]
    reads: list[Future[int]]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def held_experts(mesh: Mesh, placement: Placement) -> list[set[int]]:
    """For each MoE layer, the experts on this process's devices."""
    table, is_own = placement.physical_to_logical, [device in mesh.local_devices for device in mesh.devices.flat]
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
    planned = [(binding, holders) for binding in bindings for holders in _jobs_of(binding.weight.buffer, mesh, shape)]
    placed: dict[int, list[jax.Array]] = defaultdict(list)
    expert_bytes = dict.fromkeys(mesh.devices.flat, 0)
    window: deque[_Job] = deque()
    total = sum(binding.weight.buffer.shard_bytes(shape) * len(holders) for binding, holders in planned)
    bar = bar_class(progress)(desc="Loading weights", total=total, unit="B", unit_scale=True)

    def start(binding: Binding, holders: Holders) -> _Job:
        arrays = [
            _aligned_zeros(binding.weight.buffer.shard_shape(shape), binding.weight.buffer.dtype) for _ in holders
        ]
        reads = (
            plan_reads(binding, index, array, shape, placement) for index, array in zip(holders, arrays, strict=True)
        )
        groups = group_reads(itertools.chain(*reads))
        return _Job(binding, holders, arrays, [pool.submit(run_reads, reader, group) for group in groups])

    def place(job: _Job) -> None:
        bytes_read = 0
        for read in job.reads:
            bytes_read += read.result()
            bar.update(job.nbytes / len(job.reads))
        for array, devices in zip(job.arrays, job.holders.values(), strict=True):
            expert_bytes[devices[0]] += 0 if job.binding.experts is None else bytes_read
            placed[id(job.binding)] += jax.block_until_ready([jax.device_put(array, device) for device in devices])

    pool = ThreadPoolExecutor(reader.concurrency)
    try:
        for binding, holders in planned:
            while sum(job.nbytes for job in window) > WINDOW_BYTES:
                place(window.popleft())
            window.append(start(binding, holders))
        while window:
            place(window.popleft())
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
